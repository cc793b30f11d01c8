"""The C kernels of examples/tensile.toml."""

from tests.kernels import run_one
from tests.server import ROOT
from ulpwatch.cases.suite import read_suite


def test_the_example_tells_the_correct_kernel_from_the_faulty_ones():
    cases = read_suite(ROOT / "examples" / "tensile.toml").cases
    assert {case.name: run_one(case)["status"] for case in cases} == {
        "sgemm": "passed",
        "sgemm-bias-after-activation": "failed",
        "sgemm-ignores-ldc": "failed",
        "sgemm-beta-zero": "passed",
        "sgemm-beta-zero-reads-c": "failed",
    }
