"""The causes that only a launch in guarded buffers can prove."""

import pytest

from tests.kernels import add_case, python_case, run_all, run_one
from tests.unit.diagnose.samples import causes

INFINITE = {name: {"shape": ["M", "N"], "init": "inf"} for name in "ab"}
SKIPS_A_ROW = "def kernel(a, b, out): out[:-1] = (a + b)[:-1]"


def found(result):
    return [(entry["cause"], entry["message"]) for entry in result["report"]["findings"]]


def constants(a, b):
    return {name: {"values": [[value] * 7] * 5} for name, value in (("a", a), ("b", b))}


@pytest.mark.parametrize("mode", ["strict", "compat"])
def test_a_skipped_row_is_unwritten_in_any_dtype(mode):
    dtypes = ["float16", "bfloat16", "float64", "complex64", "float8_e5m2", "float8_e4m3fn", "int8", "uint8"]
    dtypes += ["float8_e8m0fnu", "float6_e2m3fn", "float4_e2m1fn", "int4"]
    cases = [python_case(SKIPS_A_ROW, x, dtype=x, inputs=constants(1, 2), guard_mode=mode) for x in dtypes]
    for result in run_all(*cases):
        assert found(result)[0] == ("unwritten", "The kernel never wrote 7 of 35 elements.")
        assert causes(found(result)) == ["unwritten", "tail"]


@pytest.mark.parametrize("mode", ["strict", "compat"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", "np.inf"), ("float8_e4m3fn", "np.nan"), ("int32", "-2**31"), ("uint8", "0xA5")],
)
def test_a_result_that_equals_the_poison_is_not_unwritten(mode, dtype, value):
    source = f"{SKIPS_A_ROW}; out[-1] = {value}"
    result = run_one(python_case(source, dtype=dtype, inputs=constants(1, 2), guard_mode=mode))
    assert result["status"] == "failed"
    assert not {"unwritten", "reads_output"} & set(causes(found(result)))


def test_bytes_of_4_bits_pass_whatever_their_spare_bits_unless_they_were_never_written():
    def copying(name, dtype, value, statement):
        source = f"void f(signed char *x, signed char *out) {{ for (int i = 0; i < 4; i++) {statement}; }}"
        kernel = {"backend": "c", "source": source, "entry": "f", "args": ["x", "out"]}
        inputs = {"x": {"values": [value] * 4}}
        return {"name": name, "op": "cont", "dtype": dtype, "inputs": inputs, "kernel": kernel}

    results = run_all(
        copying("spare", "float4_e2m1fn", 1.5, "out[i] = x[i] | 0x50"),
        copying("extended", "int4", -3, "out[i] = -3"),
        copying("poison", "float4_e2m1fn", -6, "out[i] = 0xBF"),
        copying("sign in bit 7", "float4_e2m1fn", -1.5, "out[i] = x[i] & 7 | 0x80"),
        copying("idle", "float4_e2m1fn", -6, "if (i) out[i] = x[i]"),
        copying("idle integers", "uint4", 5, "if (i) out[i] = x[i]"),
    )
    assert [result["status"] for result in results] == ["passed"] * 3 + ["failed"] * 3
    assert {found(result)[0] for result in results[-2:]} == {
        ("unwritten", "The kernel never wrote 1 of 4 elements.")
    }


def test_an_overflow_beside_unwritten_elements_is_counted_apart():
    result = run_one(add_case(before="M--;", after="out[3] = INFINITY;"))
    assert found(result)[0] == ("unwritten", "The kernel never wrote 7 of 35 elements.")
    assert causes(found(result))[1] == "nonfinite"


def test_an_unwritten_output_fails_though_the_poison_is_the_right_answer():
    idle, working, tensile = run_all(
        add_case("idle", before="return;", inputs=INFINITE),
        add_case("working", inputs=INFINITE),
        add_case("tensile", before="return;", inputs=INFINITE, guard_mode="compat"),
    )
    assert (idle["status"], causes(found(idle))) == ("failed", ["unwritten"])
    assert (working["status"], working["report"]["warnings"]) == ("passed", [])
    assert (tensile["status"], [x["code"] for x in tensile["report"]["warnings"]]) == (
        "passed",
        ["unwritten"],
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_adding_to_an_output_that_was_never_cleared(dtype):
    inputs = {"a": {"values": [[0, 1, 2, 3, 4, 5, 6]] * 5}, "b": {"values": [[0] * 7] * 5}}
    result = run_one(python_case("def kernel(a, b, out): out += a + b", dtype=dtype, inputs=inputs))
    message = "The kernel read 35 of the output's 35 elements before it had written them."
    assert found(result) == [("reads_output", message)]


def test_a_kernel_is_launched_again_only_if_poison_is_left():
    crashes_later = "static int launches; if (launches++) abort();"
    assert run_one(add_case(before=crashes_later))["log"] == ""
    result = run_one(add_case(before=f"{crashes_later} M--;"))
    assert causes(found(result)) == ["nonfinite", "tail"]
    assert "looks for the cause ended in an error" in result["log"]


@pytest.mark.parametrize(
    ("bound", "column", "cause"), [("<=", "j", "extra_term"), ("<", "j + 1", "stray_read")]
)
def test_a_nan_is_traced_to_the_poison_around_an_input(bound, column, cause):
    source = f"""void product(float *a, float *b, float *out) {{
        for (int i = 0; i < 5; i++) for (int j = 0; j < 7; j++) {{
            out[i * 7 + j] = 0;
            for (int k = 0; k {bound} 9; k++) out[i * 7 + j] += a[i * 9 + k] * b[k * 7 + {column}];
        }}
    }}"""
    kernel = {"backend": "c", "source": source, "entry": "product", "args": ["a", "b", "out"]}
    inputs = {"a": {"shape": [5, 9]}, "b": {"shape": [9, 7]}}
    result = run_one({"name": "product", "op": "matmul", "inputs": inputs, "kernel": kernel})
    assert causes(found(result))[:2] == [cause, "nonfinite"]


@pytest.mark.parametrize("when", ["1", "!launches++"], ids=["always", "once"])
def test_a_nan_of_the_kernels_own_is_no_stray_read(when):
    result = run_one(add_case(after=f"static int launches; if ({when}) out[3] = NAN;"))
    assert causes(found(result)) == ["nonfinite", "sparse"]


def test_a_harmless_race_is_not_blamed_for_another_fault():
    doubled = "for (int i = 0; i < M * N; i++) out[i] *= 2;"
    result = run_one(
        add_case(after=f"{doubled} static int n; if (n++) out[0] = nextafterf(out[0], 9);", repeat=3)
    )
    assert causes(found(result)) == ["scaled"]
    assert [warning["code"] for warning in result["report"]["warnings"]] == ["nondeterministic"]


def test_a_returned_output_was_never_poisoned():
    result = run_one(python_case("def kernel(a, b): return np.full_like(a, np.inf)"))
    assert causes(found(result)) == ["nonfinite"]
