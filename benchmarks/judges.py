"""Passes a sample to ulpwatch's default check and to the other tools' rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

import ulpwatch
from benchmarks.corpus import Sample
from benchmarks.problems import Array
from benchmarks.pytorch import reference, to_tensor
from ulpwatch.tensors.rounding import round_to

AUTO = "ulpwatch `auto`"
UNKNOWN = "unknown"
Checks = dict[str, dict[str, Any]]

# ggml's own limits for each kind of op.
_NMSE = {"matmul": 5e-4, "attention": 5e-4, "softmax": 1e-6}
_RELATIVE = {"matmul": 1e-2, "gelu": 1e-4, "exp": 1e-4, "add": 1e-6, "mul": 1e-6, "pad_reflect_1d": 1e-6}


class Labelled(Protocol):
    """A kernel's output, and the cause of its fault if it has one."""

    @property
    def name(self) -> str: ...
    @property
    def actual(self) -> Array: ...
    @property
    def cause(self) -> str | None: ...


@dataclass(frozen=True)
class Judgement:
    sample: Labelled
    report: dict[str, Any]
    passed: dict[str, bool]
    """By rule, among those that apply."""

    @property
    def caught(self) -> bool:
        return not self.passed[AUTO]

    @property
    def finding(self) -> str:
        findings = self.report["findings"]
        return str(findings[0]["cause"]) if findings else UNKNOWN

    @property
    def named(self) -> bool:
        return self.caught and self.finding == self.sample.cause

    @property
    def misnamed(self) -> bool:
        return self.caught and self.finding not in (self.sample.cause, UNKNOWN)


def _assert_close(actual: Array, expected: Array) -> bool:
    dtype = actual.dtype.name
    try:
        torch.testing.assert_close(to_tensor(actual, dtype), to_tensor(expected, dtype))
    except AssertionError:
        return False
    return True


def _tensor_checks() -> Checks:
    return {
        "Tensile's `almost_equal`": {"rule": "almost_equal"},
        "`pcc` at 0.99": {"rule": "pcc", "min": 0.99},
        "`pcc` at 0.999": {"rule": "pcc", "min": 0.999},
    }


def _ggml_checks(op: str) -> Checks:
    return {
        "`ggml_nmse`": {"rule": "ggml_nmse", "threshold": _NMSE.get(op, 1e-7)},
        "`ggml_relative`": {"rule": "ggml_relative", "tolerance": _RELATIVE.get(op, 1e-5)},
    }


def _dot_checks(dtype: str) -> Checks:
    checks = {"`tosa_dot_v1` (matmul, sum)": {"rule": "tosa_dot_v1"}}
    if dtype != "bfloat16":
        checks["`tosa_dot_2023` (matmul, sum; no bfloat16)"] = {"rule": "tosa_dot_2023"}
    return checks


def _verdicts(check: Callable[..., ulpwatch.Report], checks: Checks) -> dict[str, bool]:
    verdicts = check(checks=list(checks.values())).to_dict()["checks"]
    return {name: verdict["passed"] for name, verdict in zip(checks, verdicts, strict=True)}


def peers(op: str, actual: Array, expected: Array) -> dict[str, bool]:
    """The verdicts of the rules that need only the two tensors. `op` picks ggml's limits."""
    return {
        "`torch.testing.assert_close`": _assert_close(actual, expected),
        "`numpy.allclose` at 1e-2": np.allclose(actual.astype(np.float64), expected, 1e-2, 1e-2),
        **_verdicts(partial(ulpwatch.compare, actual, expected), _tensor_checks()),
        # ggml's CPU run has the output's dtype.
        **_verdicts(partial(ulpwatch.compare, actual, round_to(expected, actual.dtype)), _ggml_checks(op)),
    }


def judge(sample: Sample) -> Judgement:
    problem = sample.problem
    verify = partial(ulpwatch.verify, problem.op, problem.inputs, sample.actual, problem.params)
    report = verify().to_dict()
    passed = {AUTO: report["passed"], **peers(problem.op, sample.actual, reference(problem))}
    if problem.op in ("matmul", "sum"):
        passed |= _verdicts(verify, _dot_checks(problem.dtype))
    return Judgement(sample, report, passed)
