"""Edge shapes, hard values, repeats and shrinking."""

from unittest.mock import patch

import pytest

from tests.kernels import add_case, plans, run_all, run_one
from tests.server import ROOT
from ulpwatch.cases.suite import read_suite
from ulpwatch.diagnose import findings
from ulpwatch.execution.shrink import shrink

DEMO = {
    case.name: case.model_dump(exclude_unset=True)
    for case in read_suite(ROOT / "examples" / "demo.toml").cases
}
STANDARD_LOGITS = {"dims": {"rows": 8, "columns": 50}, "inputs": {"x": {"shape": ["rows", "columns"]}}}


def failing(case):
    return [
        plan.point.name
        for plan, result in zip(plans(case), run_all(case), strict=True)
        if result["status"] != "passed"
    ]


def test_edge_shapes_surround_the_tile_and_keep_the_given_size():
    swept = plans(add_case(dims={"N": 100, "M": 2}, edge_shapes={"N": 16}))
    assert [plan.point.name for plan in swept] == [f"add[N={size}]" for size in (1, 7, 15, 16, 17, 37, 100)]


def test_edge_shapes_find_the_tail_bug_that_round_sizes_miss():
    case = {**DEMO["bug-gemm-tail-tile"], "name": "g", "dims": {"M": 16, "N": 32, "K": 20}, "shrink": False}
    assert failing(case) == []
    assert failing({**case, "edge_shapes": {"N": 16}}) == [f"g[N={size}]" for size in (1, 7, 15, 17, 37)]


@pytest.mark.parametrize(
    "case",
    [
        {**DEMO["gemm"], "dims": {"M": 9, "N": 20, "K": 300}},
        {**DEMO["softmax"], **STANDARD_LOGITS},
        DEMO["rms-norm"],
        DEMO["pad"],
        add_case(),
    ],
    ids=lambda case: case["name"],
)
def test_correct_kernels_pass_every_kind_of_hard_values(case):
    assert failing({**case, "hard_values": True}) == []


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ({**DEMO["bug-softmax-no-maximum"], **STANDARD_LOGITS}, ["large", "cancelling", "nonfinite"]),
        (add_case(after="for (int i = 0; i < M * N; i++) out[i] = fmaxf(out[i], -INFINITY);"), ["nonfinite"]),
        (
            add_case(
                op="mul",
                after="for (int i = 0; i < 35; i++) out[i] = fabsf(a[i]) < 0x1p-126 ? 0 : a[i] * b[i];",
            ),
            ["tiny"],
        ),
    ],
)
def test_hard_values_expose_what_plain_ones_hide(case, kinds):
    assert failing({**case, "name": "k", "hard_values": True}) == [f"k[hard_values={kind}]" for kind in kinds]


def test_a_fault_in_one_launch_of_many_fails_the_case():
    flaky = add_case(after="static int launches; if (++launches == 4) out[2] = out[9] = 0;")
    assert run_one(flaky)["status"] == "passed"
    report = run_one({**flaky, "repeat": 6})["report"]
    assert (report["passed"], report["repeats"]) == (False, {"launches": 6, "differing": 1})
    assert report["findings"][0] == {
        "cause": "nondeterministic",
        "message": "1 of 6 launches on the same inputs differ from the first, in 2 of 35 elements.",
    }


def test_a_stray_write_in_a_later_launch_fails_the_case():
    report = run_one(add_case(after="static int launches; if (++launches == 3) out[-1] = 0;", repeat=5))[
        "report"
    ]
    assert report["findings"][0]["cause"] == "out_of_bounds"


def test_a_crash_does_not_erase_the_failure_of_an_earlier_launch():
    result = run_one(add_case(after="static int launches; if (launches++) abort(); out[0] = 9;", repeat=2))
    assert (result["status"], "SIGABRT" in result["log"]) == ("failed", True)


def test_launches_that_differ_within_tolerance_pass_with_a_warning():
    wobbly = add_case(
        after="static int n; if (n++) out[0] = nextafterf(out[0], 9);",
        checks=[{"rule": "allclose"}],
        repeat=3,
    )
    report = run_one(wobbly)["report"]
    assert (report["passed"], [warning["code"] for warning in report["warnings"]]) == (
        True,
        ["nondeterministic"],
    )
    assert run_one(add_case(repeat=3))["report"]["repeats"] == {"launches": 3, "differing": 0}


@pytest.mark.parametrize(
    ("fails", "smallest"),
    [
        (lambda m, k: k >= 1000, {"M": 1, "K": 1000}),
        (lambda m, k: m > 16 and m % 16 == 13, {"M": 29, "K": 1}),
        (lambda m, k: m > k, {"M": 2, "K": 1}),
    ],
)
def test_shrinking_reaches_the_smallest_failing_dims(fails, smallest):
    assert shrink({"M": 4109, "K": 4096}, lambda dims: fails(dims["M"], dims["K"])) == smallest


def test_shrinking_explains_only_the_first_and_the_smallest_failure():
    case = add_case(after="if (M > 2 && N > 4) out[0] = 0.0f / 0.0f;", dims={"M": 40, "N": 50}, shrink=True)
    with patch.object(findings, "diagnose", wraps=findings.diagnose) as diagnose:
        shrunk = run_one(case)["report"]["shrunk"]
    assert [call.args[0].shape for call in diagnose.call_args_list] == [(40, 50), (3, 5)]
    smallest = run_one({**case, "dims": shrunk["dims"], "shrink": False})["report"]
    assert shrunk["headline"] == smallest["findings"][0]["message"]


def test_a_shrunk_case_fails_in_the_same_way_and_keeps_its_settings():
    case = add_case(
        after="if (M > 2 && N > 4) out[0] = 9; if (N == 1) out[-1] = 0; if (N == 2) abort();",
        dims={"M": 40, "N": 50, "TILE": 16},
        shrink=True,
    )
    report = run_one(case)["report"]
    assert (report["shape"], report["shrunk"]["dims"], report["shrunk"]["complete"]) == (
        [40, 50],
        {"M": 3, "N": 5, "TILE": 16},
        True,
    )
    assert run_one(add_case(shrink=True))["report"]["shrunk"] is None
