import os

import psutil
import pytest

from tests.backends.examples import check_examples
from tests.kernels import add_case, run_all, run_one

NO_CHECK = [{"rule": "none"}]


def causes(result):
    return [finding["cause"] for finding in result["report"]["findings"]]


@pytest.mark.parametrize(
    ("statement", "zone", "offset"),
    [
        ("out[-1] = 0;", "before", -1),
        ("out[N] = 0;", "inside", 7),
        ("out[M * ld] = -INFINITY;", "after", 45),
        ("out[9000] = 0;", "after", 9000),
    ],
)
def test_a_stray_write_fails_under_any_rule(statement, zone, offset):
    result = run_one(add_case(after=statement, output={"row_pad": 2}, checks=NO_CHECK))
    guards = result["report"]["guards"]
    assert (result["status"], causes(result)) == ("failed", ["out_of_bounds"])
    assert {name: found["errors"] for name, found in guards.items() if found["errors"]} == {zone: 1}
    assert guards[zone]["writes"][0]["offset"] == offset


def test_a_write_beyond_the_guard_zones_crashes():
    assert "SIGSEGV" in run_one(add_case(after="out[1000000] = 0;"))["error"]["message"]


@pytest.mark.parametrize("statement", ["b[3] = 0;", "b[M * N] = 0;"])
def test_a_changed_input_fails(statement):
    result = run_one(add_case(after=statement))
    assert (result["status"], causes(result), result["report"]["modified_inputs"]) == (
        "failed",
        ["input_modified"],
        ["b"],
    )


def test_a_read_past_an_input_spoils_the_result():
    assert run_one(add_case(after="out[0] += 0 * a[M * N];"))["report"]["stats"]["nonfinite_mismatches"] == 1


def test_an_unwritten_row_fails():
    result = run_one(add_case(before="M--;"))
    assert (result["status"], causes(result), result["report"]["checks"][0]["failures"]) == (
        "failed",
        ["unwritten", "tail"],
        7,
    )


def test_an_in_place_kernel_is_judged_against_the_inputs_as_they_were():
    assert run_one(add_case(before="if (out != a) abort();", output={"alias": "a"}))["status"] == "passed"
    assert run_one(add_case(before="return;", output={"alias": "a"}))["status"] == "failed"


def test_column_major_tensors_are_only_a_matter_of_strides():
    layout = {"shape": ["M", "N"], "strides": [1, "M"]}
    flat = add_case(before="N *= M; M = 1;", inputs={"a": layout, "b": layout})
    assert run_one({**flat, "output": {"strides": [1, "M"]}})["status"] == "passed"
    assert run_one(flat)["status"] == "failed"


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"after": "undeclared = 1;"}, "compile", "undeclared"),
        ({"after": "void missing(void); missing();"}, "compile", "missing"),
        ({"flags": ["-Dadd=other"]}, "compile", "no function 'add'"),
        ({"after": "*(volatile int *)0 = 1;"}, "crash", "SIGSEGV"),
        ({"after": "abort();"}, "crash", "SIGABRT"),
        ({"after": "exit(0);"}, "crash", "exited with status 0"),
        ({"after": "signal(SIGTERM, SIG_IGN); for (;;) {}", "timeout_s": 0.5}, "timeout", "after 0.5 s"),
        ({"after": 'for (;;) puts("chatter");', "timeout_s": 0.5}, "timeout", "after 0.5 s"),
        ({"after": "fork(); for (;;) sleep(1);", "timeout_s": 0.5}, "timeout", "after 0.5 s"),
    ],
)
def test_a_broken_kernel_ends_its_own_case_and_the_next_one_runs(changes, kind, message):
    before = set(psutil.Process().children(recursive=True))
    broken, following = run_all(add_case("broken", **changes), add_case("following"))
    assert (broken["status"], broken["report"], broken["error"]["kind"]) == ("error", None, kind)
    assert message in broken["error"]["message"]
    assert len(broken["log"]) < 70_000
    assert following["status"] == "passed"
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_sweep_compiles_once_and_survives_a_crash_at_one_point(tmp_path, monkeypatch):
    compiler = tmp_path / "counting-cc"
    compiler.write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\nexec {os.environ.get("CC", "cc")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    results = run_all(add_case(after="if (M == 2) abort();", dims={"M": [1, 2, 3], "N": 4}))
    assert [result["status"] for result in results] == ["passed", "error", "passed"]
    assert (tmp_path / "calls").read_text().count("kernel.c") == 1


def test_a_missing_compiler_is_our_fault_and_not_the_kernels(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert run_one(add_case())["error"]["kind"] == "infrastructure"


def test_one_kernels_rounding_mode_does_not_reach_the_next():
    careless = add_case("careless", after="int fesetround(int); fesetround(0xc00);")
    assert [result["status"] for result in run_all(careless, add_case())] == ["passed", "passed"]


def test_the_log_has_what_the_kernel_printed_and_no_secret(monkeypatch):
    monkeypatch.setenv("ULPWATCH_ADMIN_TOKEN", "secret")
    result = run_one(add_case(after='printf("N=%d token=%d", N, getenv("ULPWATCH_ADMIN_TOKEN") != 0);'))
    assert result["log"] == "N=7 token=0"


def test_the_swept_dtype_reaches_the_source_as_a_macro():
    source = """
        #ifdef ULPWATCH_FLOAT64
        typedef double real;
        #else
        typedef float real;
        #endif
        void add(real *a, real *b, real *out, long n) { while (n--) out[n] = a[n] + b[n]; }"""
    kernel = {"backend": "c", "source": source, "entry": "add", "args": ["a", "b", "out", "M * N:int64"]}
    results = run_all(add_case(dtype=["float32", "float64"], kernel=kernel))
    assert [(result["status"], result["report"]["dtype"]) for result in results] == [
        ("passed", "float32"),
        ("passed", "float64"),
    ]


@pytest.mark.parametrize("changes", [{"dims": {"M": 0, "N": 7}}, {"checks": NO_CHECK}])
def test_a_case_that_judges_no_element_is_unchecked(changes):
    assert run_one(add_case(**changes))["status"] == "unchecked"


def test_the_examples_are_told_apart():
    environment = check_examples("c")["gemm"]["environment"]
    assert all(environment[key] for key in ("device", "compiler", "flags"))


def test_the_quantised_examples_are_told_apart():
    results = check_examples("quantised")
    causes = [result["report"]["findings"][0]["cause"] for name, result in results.items() if "bug" in name]
    assert causes == ["packing", "missing_term", "rounding"]


def test_a_group_is_passed_as_arrays():
    source = """void add(int problems, float **a, float **b, float **out, long *size) {
        for (int p = 0; p < problems; p++) for (int i = 0; i < size[p]; i++) out[p][i] = a[p][i] + b[p][i];
    }"""
    args = ["problems", "a[]", "b[]", "out[]", "M * N:int64[]"]
    kernel = {"backend": "c", "source": source, "entry": "add", "args": args}
    result = run_one(add_case(kernel=kernel, group=[{"dims": {"M": 2}}, {"dims": {"M": 9}}]))
    assert (result["error"] or result["status"]) == "passed"
