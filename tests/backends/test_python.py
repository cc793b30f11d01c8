import pytest

from tests.kernels import python_case, run_all, run_one


def test_a_function_of_its_inputs_runs_in_every_float_dtype():
    dtypes = ["float64", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int32"]
    results = run_all(python_case("def kernel(a, b): return a + b", dtype=dtypes))
    assert [(result["status"], result["report"]["dtype"]) for result in results] == [
        ("passed", name) for name in dtypes
    ]
    assert results[0]["report"]["guards"] is None


def test_a_function_may_ask_for_dims_and_for_the_guarded_output():
    source = """def kernel(a, b, out, N):
        np.add(a, b, out=out)
        np.lib.stride_tricks.as_strided(out, (1, N + 1))[0, N] = 0"""
    assert run_one(python_case(source, output={"row_pad": 1}))["report"]["guards"]["inside"]["errors"] == 1


def test_changing_an_input_fails_unless_the_output_aliases_it():
    source = "def kernel(a, b):\n    a += b\n    return a"
    assert run_one(python_case(source))["report"]["modified_inputs"] == ["a"]
    assert run_one(python_case(source, output={"alias": "a"}))["status"] == "passed"


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("def kernel(a, b) return", "compile", "SyntaxError"),
        ("def other(a, b): pass", "compile", "no function 'kernel'"),
        ("def kernel(a, b): return 1 / 0", "crash", 'File "kernel.py", line 2, in kernel'),
        ("def kernel(a, b): raise SystemExit(0)", "crash", "SystemExit"),
        ("def kernel(a, b): a + b", "crash", "must return its output"),
        (
            "def kernel(a, b): return (a + b)[0]",
            "crash",
            "returned float32 [7], but the output is float32 [5, 7]",
        ),
        ("def kernel(a, b): return np.float64(a + b)", "crash", "returned float64"),
        ("import ctypes\ndef kernel(a, b): ctypes.string_at(0)", "crash", "SIGSEGV"),
        ("def kernel(a, b):\n    while True: pass", "timeout", "still running"),
    ],
)
def test_a_broken_function_gets_no_verdict(source, kind, message):
    error = run_one(python_case(source, timeout_s=0.5 if kind == "timeout" else 60))["error"]
    assert error["kind"] == kind
    assert message in error["message"]


def two_outputs(source, reference="return {'total': a + b, 'larger': np.maximum(a, b)}"):
    shaped = {"shape": ["M", "N"]}
    own = {"backend": "python", "source": f"import numpy as np\ndef kernel(a, b): {reference}"}
    return python_case(source, op=None, reference=own, outputs={"total": shaped, "larger": shaped})


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("def kernel(a, b): return a + b, np.maximum(a, b)", "passed"),
        ("def kernel(a, b): return {'larger': np.maximum(a, b), 'total': a + b}", "passed"),
        ("def kernel(a, b, total): np.add(a, b, out=total); return np.maximum(a, b)", "passed"),
        ("def kernel(a, b): return np.maximum(a, b), a + b", "failed"),
        ("def kernel(a, b, total, larger): np.add(a, b, out=total)", "failed"),
        ("def kernel(a, b): return a + b", "error"),
        ("def kernel(a, b): return a + b, np.maximum(a, b), a", "error"),
        ("def kernel(a, b): return {'total': a + b, 'larger': np.maximum(a, b), 'other': a}", "error"),
    ],
)
def test_several_outputs_are_returned_or_filled_in(source, status):
    assert run_one(two_outputs(source))["status"] == status


def test_a_stray_write_past_a_named_output_fails():
    source = """def kernel(a, b, total, larger):
    total[:], larger[:] = a + b, np.maximum(a, b)
    np.lib.stride_tricks.as_strided(larger, (6, 7))[5, 0] = 0"""
    assert run_one(two_outputs(source))["status"] == "failed"


@pytest.mark.parametrize(
    ("total", "kind"), [("np.float32(a + b)", None), ("(a + b)[0]", "reference"), ("a + b + 1j", "reference")]
)
def test_a_reference_may_return_any_real_dtype_but_only_the_outputs_shape(total, kind):
    right = "def kernel(a, b): return a + b, np.maximum(a, b)"
    result = run_one(two_outputs(right, f"return {total}, np.maximum(a, b)"))
    assert (result["error"]["kind"] if result["error"] else result["status"]) == (kind or "passed")


@pytest.mark.parametrize("body", ["out[...] = a - b; return a + b", "out = a + b; return out"])
def test_an_output_that_was_handed_over_is_judged_and_not_what_is_returned(body):
    assert run_one(python_case(f"def kernel(a, b, out): {body}"))["status"] == "failed"
