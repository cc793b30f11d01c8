"""What a case's buffers catch, under each setting."""

import pytest

from tests.kernels import add_case, python_case, run_one


def errors(result):
    return {name: zone["errors"] for name, zone in result["report"]["guards"].items() if zone["errors"]}


@pytest.mark.parametrize(
    "statement", ["out[M * N] /= 3;", "out[M * N] += b[M * N];", "out[M * N] = b[M * N];"]
)
@pytest.mark.parametrize("output", [{}, {"alias": "a"}])
def test_an_overrun_that_reads_before_it_writes_is_caught(statement, output):
    assert errors(run_one(add_case(after=statement, output=output))) == {"after": 1}


@pytest.mark.parametrize("dtype", ["int16", "uint8", "float8_e4m3fnuz"])
def test_a_copy_that_overruns_is_caught_where_both_poisons_are_one_value(dtype):
    source = """def kernel(a, b, out):
        out[...] = a + b
        longer = lambda x: np.lib.stride_tricks.as_strided(x.view(np.uint8), (x.nbytes + 1,), (1,))
        longer(out)[-1] = longer(a)[-1]"""
    assert errors(run_one(python_case(source, dtype=dtype))) == {"after": 1}


def test_compat_mode_misses_what_tensile_misses():
    negative, sampled = (
        add_case(after="out[-1] = -INFINITY;"),
        add_case(after="out[N] = 0;", output={"row_pad": 1}, elements_to_validate=5),
    )
    for case in (negative, sampled):
        assert [run_one({**case, "guard_mode": mode})["status"] for mode in ("strict", "compat")] == [
            "failed",
            "passed",
        ]


@pytest.mark.parametrize(
    ("index", "mode", "caught"),
    [
        ("-1", "nan", None),
        ("-1", "GuardPageFront", "start"),
        ("-1", "GuardPageBack", None),
        ("M * N", "guard_page_back", "end"),
        ("M * N", "GuardPageAll", "end"),
        ("0", "GuardPageAll", None),
    ],
)
def test_a_guard_page_catches_a_read_whose_value_is_never_used(index, mode, caught):
    result = run_one(add_case(after=f"((volatile float *)a)[{index}];", bounds_check=mode))
    assert result["status"] == ("error" if caught else "passed")
    assert not caught or f"each tensor's {caught}" in result["error"]["message"]


def test_a_disabled_bounds_check_examines_no_zone():
    result = run_one(add_case(after="out[-1] = 0;", bounds_check="Disable"))
    assert (result["status"], result["report"]["guards"]) == ("passed", None)


@pytest.mark.parametrize(("print_max", "listed"), [(0, 0), (3, 3), (-1, 20)])
def test_print_max_caps_each_zones_list(print_max, listed):
    zone = run_one(add_case(after="for (int i = 1; i <= 20; i++) out[-i] = 0;", print_max=print_max))[
        "report"
    ]["guards"]["before"]
    assert (zone["errors"], len(zone["writes"])) == (20, listed)


def test_a_literal_reference_keeps_its_digits():
    case = {"name": "two", "dtype": "float16", "actual": {"values": [1]}, "expected": {"values": [1.0004]}}
    assert run_one(case)["report"]["stats"]["max_abs"] == pytest.approx(0.0004)
