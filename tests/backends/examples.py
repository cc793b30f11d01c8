"""Runs a backend's suite in examples/."""

from tests.kernels import plans, run_all
from tests.server import ROOT
from ulpwatch.cases.suite import read_suite


def example_cases(backend):
    suite = read_suite(ROOT / "examples" / f"{backend}.toml")
    return [case.model_dump(exclude_unset=True) for case in suite.cases]


def check_examples(backend):
    """Asserts that the cases named bug-* fail and that the others pass. Returns the results by name."""
    cases = example_cases(backend)
    results = dict(zip((plan.point.name for plan in plans(*cases)), run_all(*cases), strict=True))
    verdicts = {name: result["error"] or result["status"] for name, result in results.items()}
    assert verdicts == {name: "failed" if name.startswith("bug-") else "passed" for name in results}
    assert set(verdicts.values()) == {"passed", "failed"}
    return results
