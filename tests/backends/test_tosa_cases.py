"""TOSA's data sets and rules in cases, with a compiled kernel."""

import re
import tomllib

import pytest

from tests.kernels import plans, run_all
from tests.server import ROOT
from ulpwatch import InputError, tosa

EXAMPLES = ROOT / "examples"
MANUAL = (ROOT / "docs/reference/tosa.md").read_text()


def example(number, **changes):
    case = tomllib.loads((EXAMPLES / "tosa.toml").read_text())["cases"][number]
    case["kernel"]["source"] = (EXAMPLES / case["kernel"].pop("file")).read_text()
    return {**case, **changes}


@pytest.mark.parametrize(("number", "status", "reason"), [(0, "passed", None), (1, "failed", "element")])
def test_the_example_tells_its_kernels_apart_on_all_six_sets(number, status, reason):
    results = run_all(example(number))
    assert [result["status"] for result in results] == [status] * 6
    for data_set, result in enumerate(results):
        checks = result["report"]["checks"]
        assert [(check["params"]["s"], check["reason"]) for check in checks] == [(data_set, reason)] * 2


def test_a_sample_keeps_the_limits_and_the_bound():
    dims = {"M": 32, "N": 40, "K": 64, "data_set": 3}
    cases = [example(1, dims=dims), example(1, name="sampled", dims=dims, elements_to_validate=200)]
    whole, sampled = (result["report"] for result in run_all(*cases))
    assert sampled["stats"]["count"] < whole["stats"]["count"]
    for every, some in zip(whole["checks"], sampled["checks"], strict=True):
        assert some["params"] == every["params"]
        assert every["value"] / 4 < some["value"] <= every["value"] * (1 + 1e-9)


def test_a_check_cannot_claim_another_data_set():
    with pytest.raises(InputError, match="data set 0, not 1"):
        plans(example(0, checks=[{"rule": "tosa_dot_v1", "s": 1}]))


def test_the_manual_names_every_function_and_its_example_runs():
    assert [name for name in tosa.__all__ if f"`{name}(" not in MANUAL] == []
    (code,) = re.findall("```python\n(.*?)```", MANUAL, re.DOTALL)
    exec(code, {})
