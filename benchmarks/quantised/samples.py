"""Runs the trials' kernels to make the corpus, and judges it. Samples are never chosen by their verdicts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

import ulpwatch
from benchmarks.corpus import stream
from benchmarks.judges import AUTO, Judgement, peers
from benchmarks.problems import Array, Random
from benchmarks.quantised import ggml_products, matrix_units, quantisers, scaled_products
from benchmarks.quantised.trial import DATA, Kernel, Output, Trial

# Each family's formats, and how to draw a trial in one of them on one kind of data.
FAMILIES: dict[str, dict[str, Callable[[Random, str], Trial]]] = {
    "scaled_matmul": scaled_products.TRIALS,
    "quantize": quantisers.TRIALS,
    "ggml": ggml_products.TRIALS,
    "matrix_units": matrix_units.TRIALS,
}
# A trial runs all its correct kernels, and this share of its faults, which take longer to judge.
_FAULT_SHARE = 0.5


@dataclass(frozen=True)
class Sample:
    name: str
    trial: Trial
    kernel: Kernel
    output: Output

    @property
    def actual(self) -> Array:
        return self.trial.numbers(self.output)

    @property
    def cause(self) -> str | None:
        return self.kernel.cause


def is_gross(sample: Sample) -> bool:
    """Whether a fault's largest or RMS error is at least twice that of the worst correct kernel.

    This is what counts as a fault in `benchmarks.functions`. Quantisers have no rounding noise to hide in.
    """
    trial = sample.trial
    if trial.op == "quantize":
        return True

    def sizes(output: Output) -> Array:
        errors = np.nan_to_num(np.abs(trial.numbers(output) - trial.expected), nan=np.inf)
        return np.array([errors.max(), np.sqrt(np.square(errors).mean())])

    rivals = (x for x in trial.kernels.values() if not x.cause and x.precision == sample.kernel.precision)
    with np.errstate(all="ignore"):
        worst = np.max([np.zeros(2), *(sizes(x.run()) for x in rivals)], 0)
        return bool(np.any(sizes(sample.output) >= 2 * worst))


def _kernels(seed: int) -> Iterator[tuple[str, Trial, Kernel]]:
    for family, formats in FAMILIES.items():
        for (form, draw_trial), data in product(formats.items(), DATA):
            place = f"{family}/{form}/{data}"
            trial = draw_trial(stream(seed, place), data)
            for name, kernel in trial.kernels.items():
                if not kernel.cause:
                    yield f"correct/{place}/{name}", trial, kernel
                elif stream(seed, place, name).random() < _FAULT_SHARE:
                    yield f"faulty/{place}/{kernel.cause}/{name}", trial, kernel


def _equal(first: Output, second: Output) -> bool:
    if isinstance(first, dict):
        return all(_equal(first[name], second[name]) for name in first)
    return np.array_equal(*(x.float() if isinstance(x, torch.Tensor) else x for x in (first, second)))


def build(seed: int, only: str = "") -> tuple[list[Sample], list[str]]:
    """The samples whose names contain `only`, and the names of the faults that equal a correct kernel."""
    samples, dropped = [], []
    for name, trial, kernel in _kernels(seed):
        if only not in name:
            continue
        with np.errstate(all="ignore"):
            sample = Sample(name, trial, kernel, kernel.run())
            # An output may be right under one declaration and wrong under another.
            rivals = (x for x in trial.kernels.values() if not x.cause and x.precision == kernel.precision)
            if kernel.cause and any(_equal(sample.output, x.run()) for x in rivals):
                dropped.append(name)
            else:
                samples.append(sample)
    return samples, dropped


def judge(sample: Sample) -> Judgement:
    trial = sample.trial
    report = ulpwatch.verify(trial.op, trial.inputs, sample.output, trial.params, sample.kernel.precision)
    # An `unchecked` report neither catches a fault nor passes a correct kernel.
    passed = report.status != "failed" if sample.cause else report.passed
    with np.errstate(all="ignore"):
        others = peers("quantize" if trial.op == "quantize" else "matmul", sample.actual, trial.expected)
    whole = report.to_dict()
    # Of a quantiser's outputs, show the check of one that failed.
    checks = [check for part in (whole, *whole.get("parts", {}).values()) for check in part["checks"]]
    return Judgement(
        sample, whole | {"checks": sorted(checks, key=lambda x: x["passed"])}, {AUTO: passed, **others}
    )
