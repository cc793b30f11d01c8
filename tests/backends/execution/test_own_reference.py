"""A case's own reference, and several outputs."""

import pytest

from tests.kernels import add_case, python_case, run_one


def own(source, case=None, **changes):
    reference = {"backend": "python", "source": f"import numpy as np\ndef kernel(a, b): {source}"}
    return {
        **(case or add_case()),
        "op": None,
        "reference": reference,
        "output": {"shape": ["M", "N"]},
        **changes,
    }


def test_a_python_reference_gets_float64_copies():
    assert run_one(own("assert a.dtype == np.float64; a += b; return a"))["status"] == "passed"
    assert run_one(own("return a - b"))["status"] == "failed"


@pytest.mark.parametrize(("c_type", "changes"), [("float", {}), ("double", {"reference_dtype": "float64"})])
def test_a_c_reference_has_the_kernels_types_unless_it_asks_for_wider(c_type, changes):
    kernel = add_case()["kernel"]
    case = own(
        "", reference={**kernel, "source": kernel["source"].replace("float *", f"{c_type} *")}, **changes
    )
    report = run_one(case)["report"]
    assert (report["passed"], report["stats"]["max_abs"] > 0) == (True, c_type == "double")


@pytest.mark.parametrize(
    "case",
    [
        own("return 1 / 0"),
        own("return a[0]"),
        own("syntax error"),
        own("", reference={"backend": "python", "source": "def kernel(a, b, out): return a + b"}),
        own("", reference=add_case(before="M--;")["kernel"]),
        own("", reference=add_case(after="out[-1] = 0;")["kernel"]),
    ],
)
def test_a_fault_in_the_reference_is_not_the_kernels(case):
    assert run_one(case)["error"]["kind"] == "reference"


def test_a_compiled_references_nan_is_matched_by_default():
    assert run_one(own("", reference=add_case()["kernel"], hard_values="nonfinite"))["status"] == "passed"


def test_a_reference_judges_an_output_from_elsewhere():
    given = {"inputs": {"a": {"values": [1, 2]}, "b": {"values": [3, 4]}}, "kernel": None, "output": {}}
    assert [
        run_one(own("return a * b", **given, actual={"values": [3, last]}))["status"] for last in (8, 6)
    ] == ["passed", "failed"]


def test_further_outputs_are_parts_and_all_must_pass():
    outputs = {"total": {"shape": ["M", "N"]}, "largest": {"shape": ["M"]}}
    kernel = python_case("def kernel(a, b): return {'total': a + b, 'largest': a.min(-1)}")
    report = run_one(own("return a + b, a.max(-1)", kernel, output={}, outputs=outputs))["report"]
    assert (report["passed"], report["checks"][0]["passed"]) == (False, True)
    assert {name: part["passed"] for name, part in report["parts"].items()} == {"largest": False}
