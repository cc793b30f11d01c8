import pytest

from tests.backends.examples import check_examples
from tests.kernels import add_case, run_all, run_one

PRELUDE = "import os, sys, numpy as np\na, b = map(np.load, sys.argv[1:3])\nout = sys.argv[3]\n"


def case(body, **changes):
    command = ["{python}", "{source}", "{a}", "{b}", "{out}", "{M}"]
    return add_case(kernel={"backend": "command", "source": PRELUDE + body, "command": command}, **changes)


def test_the_examples_are_told_apart():
    assert "--bug-skip" in check_examples("command")["bug-systolic-array-last-pass"]["environment"]["command"]


@pytest.mark.parametrize("form", ["npy", "raw"])
def test_every_dtype_makes_the_round_trip_through_a_script(form):
    script = '#!/bin/sh\necho "$3"; cp "$1" "$2"'
    command = ["{source}", "{a}", "{out}", "{{{M}x{a.shape1}}} $HOME; {dtype}"]
    results = run_all(
        add_case(
            kernel={"backend": "command", "source": script, "command": command, "format": form},
            dtype=["float32", "bfloat16", "float8_e5m2"],
            inputs={"a": {"shape": ["M", "N"], "strides": [1, 6]}, "b": {"values": [0]}},
        )
    )
    assert [result["error"] or result["status"] for result in results] == ["passed"] * 3
    assert results[0]["log"].strip() == "{5x7} $HOME; float32"


def test_an_earlier_launchs_output_is_never_read():
    only_once = "if sys.argv[4] == '1': np.save(out, np.zeros((5, 7), 'f'))"
    zeros = {"values": [[0] * 7] * 5}
    first, second = run_all(case(only_once, dims={"M": [1, 2]}, inputs={"a": zeros, "b": zeros}))
    assert (first["status"], second["status"]) == ("passed", "error")


def test_a_changed_input_file_fails():
    report = run_one(case("np.save(out, a + b); np.save(sys.argv[1], b)"))["report"]
    assert (report["passed"], report["modified_inputs"]) == (False, ["a"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("np.save(out, a + b); sys.exit(3)", "exited with status 3"),
        ("pass", "did not write out.npy"),
        ("np.save(out, a + b); os.truncate(out, 200)", "truncated"),
        ("np.save(out, (a + b).ravel())", "holds float32 [35], but the output is float32 [5, 7]"),
        ("np.save(out, np.float64(a + b))", "holds float64"),
        ("(a + b).tofile(out)", "not a .npy"),
    ],
)
def test_a_bad_output_gets_no_verdict(body, message):
    error = run_one(case(body))["error"]
    assert error["kind"] == "crash"
    assert message in error["message"]


@pytest.mark.parametrize(
    ("command", "kind", "message"),
    [
        (["cp", "{b}", "{out}"], "crash", "takes 140 bytes, but it holds 4"),
        (["cp", "{a}", "{outt}"], "input", "Did you mean 'out'?"),
        (["no-such-simulator"], "infrastructure", "cannot run 'no-such-simulator'"),
    ],
)
def test_a_bad_command_gets_no_verdict(command, kind, message):
    kernel = {"backend": "command", "command": command, "format": "raw"}
    error = run_one(add_case(kernel=kernel, inputs={"a": {"shape": [5, 7]}, "b": {"shape": [1]}}))["error"]
    assert error["kind"] == kind
    assert message in error["message"]


def test_a_script_with_no_interpreter_line_is_the_users_mistake():
    error = run_one(
        add_case(kernel={"backend": "command", "source": "true", "command": ["{source}", "{out}"]})
    )["error"]
    assert (error["kind"], "#!" in error["message"]) == ("input", True)
