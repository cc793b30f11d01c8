"""Reports of made-up models. They need no PyTorch: each layer is a real comparison of two small tensors."""

from dataclasses import replace
from functools import cache

import numpy as np

import ulpwatch
from ulpwatch.api import Comparison
from ulpwatch.client.reporting import Reporter
from ulpwatch.execution.check import CheckedOutput
from ulpwatch.report.model import Layer, Report

EXPECTED = np.linspace(1, 2, 24 * 40).reshape(24, 40)
ROUNDING, DRIFTED, WRONG = 1e-6, 4e-6, 0.5


@cache
def _checked(error):
    """A large error is in the last column only. None stands for a layer that is not judged."""
    actual = EXPECTED * (1 + (error or 0) * (np.arange(40) >= (39 if error == WRONG else 0)))
    checks = [{"rule": "none"} if error is None else {"rule": "allclose", "rtol": 1e-5, "atol": 0}]
    report = ulpwatch.compare(actual := actual.astype(np.float32), EXPECTED, checks)
    return CheckedOutput(report, actual, EXPECTED if report.failed else None)


def blocks(count):
    """The names in a model with this many blocks, in the order in which they finish."""
    members = ".norm", ".mlp.fc", ".mlp", ""
    return [*(f"blocks.{number}{member}" for number in range(count) for member in members), "(model)"]


def made_up_model(names, errors=None):
    """`errors` has the relative error of each layer that is not to have ROUNDING."""
    outputs, built_up = {}, 0.0
    for name in names:
        output = _checked((errors or {}).get(name, ROUNDING))
        own = (output.report.stats.to_dict()["rmse"] or 0) / float(np.sqrt(np.mean(EXPECTED**2)))
        built_up = float(np.hypot(built_up, own))
        module = name.removesuffix(".grad").partition(" #")[0]
        layer = Layer(
            module, "Linear", module.count("."), "the output", name.endswith(".grad"), own, built_up
        )
        outputs[name] = output._replace(report=replace(output.report, layer=layer))
    report = Report.gathered({name: output.report for name, output in outputs.items()})
    return Comparison(report, outputs, {"x": EXPECTED}, None)


def model_case(names, errors=None):
    return {"name": "port", **Reporter(2**20).case_of(made_up_model(names, errors))}
