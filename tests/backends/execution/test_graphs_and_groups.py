"""Graphs and groups."""

import importlib.util
from unittest.mock import patch

import numpy as np
import pytest

import ulpwatch
from tests.conftest import need
from tests.kernels import plans, python_case, run_one
from tests.server import ROOT
from ulpwatch.cases.suite import read_suite
from ulpwatch.diagnose import findings
from ulpwatch.rules.auto import Auto

GROUPED = """
void grouped(int problems, float **a, float **b, float **out, int *M, int *N, int K) {
    for (int p = 0; p < problems; p++)
        for (int i = 0; i < M[p]; i++)
            for (int j = 0; j < N[FOR_COLUMNS]; j++) {
                float sum = 0;
                for (int k = 0; k < K; k++) sum += a[p][i * K + k] * b[p][k * N[p] + j];
                out[p][i * N[p] + j] = sum;
            }
}"""


def transformer(**changes):
    return {
        **read_suite(ROOT / "examples" / "transformer.toml").cases[0].model_dump(exclude_unset=True),
        **changes,
    }


def grouped(for_columns):
    arguments = ["problems", "a[]", "b[]", "out[]", "M[]", "N[]", "K"]
    return {
        "name": "grouped",
        "op": "gemm",
        "dims": {"M": 4, "K": 9},
        "group": [{"dims": {"N": 5}}, {"dims": {"N": 7, "M": 2}}, {"dims": {"N": 5}}],
        "inputs": {"a": {"shape": [1, "M", "K"]}, "b": {"shape": [1, "K", "N"]}},
        "kernel": {
            "backend": "c",
            "source": GROUPED,
            "entry": "grouped",
            "args": arguments,
            "flags": [f"-DFOR_COLUMNS={for_columns}"],
        },
    }


def chain(*bodies, **changes):
    """Each node should double the one before."""
    names = ["x", *(f"n{number}" for number in range(len(bodies)))]
    nodes = [
        {
            "name": name,
            "op": "add",
            "inputs": {"a": source, "b": source},
            "kernel": {"backend": "python", "source": f"def kernel(a, b): return {body}"},
        }
        for source, name, body in zip(names, names[1:], bodies, strict=False)
    ]
    return {"name": "chain", "inputs": {"x": {"values": [1, 2]}}, "nodes": nodes, **changes}


def failed_parts(report):
    return [name for name, part in report["parts"].items() if not part["passed"]]


@pytest.mark.parametrize("use_cpu_result", [True, False])
def test_the_transformers_broken_kernel_is_named_and_no_other(use_cpu_result):
    report = run_one(transformer(use_cpu_result=use_cpu_result))["report"]
    assert (failed_parts(report), report["shows"], len(report["parts"])) == (["activation"], "activation", 10)


def test_the_accumulated_error_takes_no_second_allowance_or_diagnosis():
    with (
        patch.object(findings, "diagnose", wraps=findings.diagnose) as diagnose,
        patch.object(Auto, "bind", autospec=True, side_effect=Auto.bind) as bind,
    ):
        run_one(chain("a + b + 1", "a + b", "a + b"))
    assert (bind.call_count, diagnose.call_count) == (3, 1)


def test_without_the_cpu_result_the_error_is_seen_to_grow():
    parts = run_one(chain("a + b", "a + b + 1", "a + b", "a + b"))["report"]["parts"].values()
    assert [part["accumulated"]["max_abs"] for part in parts] == [0, 1, 2, 4]
    assert [part["stats"]["max_abs"] for part in parts] == [0, 1, 0, 0]


@pytest.mark.parametrize("use_cpu_result", [True, False])
def test_nan_neither_hides_a_later_fault_nor_fails_an_innocent_node(use_cpu_result):
    case = chain(
        "a * float('nan')", "a + b", "a - b", use_cpu_result=use_cpu_result, checks=[{"rule": "almost_equal"}]
    )
    assert failed_parts(run_one(case)["report"]) == ["n0", "n2"]


def test_with_the_cpu_result_a_node_gets_the_reference():
    bodies = "a + b + 1", "a + b if a[0] == 2 else 1 / 0"
    assert list(run_one(chain(*bodies, use_cpu_result=True))["report"]["parts"]) == ["n0", "n1"]
    assert list(run_one(chain(*bodies))["report"]["parts"]) == ["n0"]


def test_a_declined_node_hides_no_earlier_failure():
    need(importlib.util.find_spec("ggml"), "this needs a backend that declines ops: make backends")
    declined = {"name": "last", "op": "tanh", "inputs": {"x": "n0"}, "kernel": {"backend": "ggml"}}
    cases = [chain(body) for body in ("a + b", "a - b")]
    assert [run_one({**case, "nodes": [*case["nodes"], declined]})["status"] for case in cases] == [
        "unsupported",
        "failed",
    ]


def test_a_node_that_is_not_judged_is_named():
    case = chain("a - b", "a + b")
    case["nodes"][0]["checks"] = [{"rule": "none"}]
    report = run_one(case)["report"]
    assert (report["parts"]["n0"]["status"], report["warnings"][0]["message"]) == (
        "unchecked",
        "No element was judged in: n0.",
    )


def test_a_tensor_keeps_its_strides_between_nodes():
    case = chain("a + b", "a + b if a.flags.f_contiguous else a", inputs={"x": {"shape": [2, 3]}})
    case["nodes"][0]["output"] = {"strides": [1, 2]}
    assert run_one(case)["status"] == "passed"


def test_indices_are_drawn_in_range_and_do_not_set_the_graphs_dtype():
    kernel = {"backend": "python", "source": "def kernel(x, indices): return x[indices]"}
    node = {"name": "rows", "op": "get_rows", "inputs": {"x": "table", "indices": "ids"}, "kernel": kernel}
    inputs = {"ids": {"shape": [20], "dtype": "int32"}, "table": {"shape": [4, 3]}}
    report = run_one({"name": "lookup", "inputs": inputs, "nodes": [node]})["report"]
    assert (report["passed"], report["dtype"]) == (True, "float32")


def test_a_node_that_crashes_is_named_and_hides_no_earlier_failure():
    assert "stopped at n1" in run_one(chain("a + b", "1 / 0"))["error"]["message"]
    result = run_one(chain("a - b", "1 / 0"))
    assert (result["status"], result["report"]["warnings"][0]["code"]) == ("failed", "stopped")


def test_a_node_cannot_use_a_later_one():
    case = chain("a + b", "a + b")
    case["nodes"][0]["inputs"]["b"] = "n1"
    with pytest.raises(ulpwatch.InputError, match=r"nodes\[0\].inputs.b: unknown input or earlier node 'n1'"):
        plans(case)


def test_ggmls_log_is_in_the_results_log():
    log = run_one(chain("a + b + 1", log_differences=True))["log"]
    assert log.splitlines() == [
        "n0:",
        "[0] a 1, b 1, reference 2, device 3, difference 1",
        "[1] a 2, b 2, reference 4, device 5, difference 1",
        "0 of 2 elements match",
    ]


def test_one_launch_serves_a_group_and_each_problem_is_judged():
    correct = run_one(grouped("p"))["report"]
    assert (correct["passed"], [part["shape"] for part in correct["parts"].values()]) == (
        True,
        [[1, 4, 5], [1, 2, 7], [1, 4, 5]],
    )
    assert correct["parts"]["0"]["stats"] != correct["parts"]["2"]["stats"]
    assert failed_parts(run_one(grouped("0"))["report"]) == ["1"]


def test_the_library_takes_groups_and_further_outputs():
    a = np.ones((1, 2, 2), np.float32)
    inputs = {"a": a, "b": a}
    report = ulpwatch.verify("gemm", [inputs, inputs], [2 * a, {"out": 2 * a, "e": 3 * a}])
    assert failed_parts(report.to_dict()) == ["1.e"]
    with pytest.raises(ulpwatch.InputError, match="a list of 2 outputs"):
        ulpwatch.verify("gemm", [inputs, inputs], [2 * a])


def test_a_group_that_no_worker_could_hold_is_refused():
    with pytest.raises(ulpwatch.InputError, match="4,831,838,208 elements in all"):
        plans(python_case("", dims={"M": 2**14, "N": 2**14}, group=[{}] * 6))
