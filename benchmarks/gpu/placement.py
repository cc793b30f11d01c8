"""Checks that are computed on the GPU that holds their tensors, beside the same checks on the CPU."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

import ulpwatch
from benchmarks.gpu import simulated
from benchmarks.gpu.row import Machine, Report, Row
from ulpwatch.execution import placement
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.tensors.convert import as_torch


@dataclass
class Gpu:
    device: torch.device
    simulation: simulated.SimulatedGpu | None
    # What the two checks of the last `assert_agrees` took.
    seconds: tuple[float, float] = 0, 0

    def __call__(self, values):
        """An array, a tensor or a dict of them, on this device."""
        if isinstance(values, dict):
            return {name: self(x) for name, x in values.items()}
        return (as_torch(values) if isinstance(values, np.ndarray) else values).to(self.device)

    def assert_agrees(self, function: Callable, *args, **options) -> ulpwatch.Report:
        """The reports that the device itself gives, pass or fail, are the CPU's. Returns the call's."""
        is_sampled = any(map(callable, args[function is ulpwatch.verify_kernel :]))
        passed_on_device, attempts = placement._passed_on_device, []

        def noting(check, *rest):
            def noted(*tensors):
                try:
                    attempts.append(check(*tensors))
                except Exception as error:
                    attempts.append(error)
                    raise
                return attempts[-1]

            return passed_on_device(noted, *rest)

        with without_diagnosis(), patch.object(placement, "_passed_on_device", noting):
            started = time.perf_counter()
            found = function(*args, **options)
            between = time.perf_counter()
            wanted = function(*args, **options, reference_device="cpu")
            self.seconds = between - started, time.perf_counter() - between
        assert attempts, "the check stayed on the CPU"
        if errors := [x for x in attempts if isinstance(x, Exception)]:
            raise errors[0]
        on_cpu = [replace(x, parts={}) for x in (wanted, *wanted.parts.values()) if not x.shows]
        for ours, theirs in zip((x.report for x in attempts[0].values()), on_cpu, strict=True):
            if is_sampled:
                _assert_alike(ours, theirs)
                continue
            _assert_same(ours.to_dict(), theirs.to_dict(), 1e-4, "report")
            np.testing.assert_allclose(ours.heatmap.cells, theirs.heatmap.cells, 1e-3, 1e-5)
        assert found.status == wanted.status
        return found


def _assert_alike(ours: ulpwatch.Report, theirs: ulpwatch.Report) -> None:
    """A function's noise is drawn from the last bits of its values, which differ between machines."""
    assert (ours.status, ours.stats.count) == (theirs.status, theirs.stats.count)
    _assert_same(ours.stats.max_abs, theirs.stats.max_abs, 1e-4, "the largest error")
    typical = (float(np.median(x.heatmap.cells)) for x in (ours, theirs))
    # One element's allowance rests on 16 samples, so two of them differ by a quarter as a rule.
    _assert_same(*typical, 0.25 if ours.stats.count >= 16 else 0.65, "the median share of the allowance")


def _assert_same(found: object, wanted: object, tolerance: float, path: str) -> None:
    if isinstance(wanted, dict | list) and len(found) == len(wanted):
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            _assert_same(found[key], wanted[key], tolerance, f"{path}.{key}")
        return
    is_close = isinstance(wanted, float) and math.isclose(found, wanted, rel_tol=tolerance, abs_tol=1e-13)
    assert is_close or found == wanted, f"{path} is {found} on the device, and {wanted} on the CPU"


@contextmanager
def any_gpu(is_real: bool) -> Iterator[Gpu]:
    if is_real:
        yield Gpu(torch.device("cuda"), None)
        return
    with ExitStack() as stack:
        stack.enter_context(patch.object(placement, "has_float64", simulated.DEVICE.__eq__))
        yield Gpu(simulated.DEVICE, stack.enter_context(simulated.SimulatedGpu()))


def _mlp(x, up, down):
    return functional.gelu(x @ up / 32) @ down


def _attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _run(machine: Machine, row: Row, kernel: Callable, reference, shapes: dict, dtype: str, params) -> Report:
    """The CPU computes the output, so that a row depends on no GPU kernel's arithmetic."""
    sizes = {name: tuple(machine.size(n, min(n, 16)) for n in shape) for name, shape in shapes.items()}
    inputs = {name: machine.draw(name, shape, dtype).cpu() for name, shape in sizes.items()}
    actual = kernel(*(x.double() for x in inputs.values())).to(getattr(torch, dtype))
    if row.is_fault:
        actual[..., -1, -1] += 2 * actual.abs().max()
    with any_gpu(machine.is_gpu) as gpu, patch.object(placement, "FEWEST_ELEMENTS", 1):
        if reference:
            report = gpu.assert_agrees(ulpwatch.verify, reference, gpu(inputs), gpu(actual), params)
        else:
            report = gpu.assert_agrees(ulpwatch.compare, gpu(actual), gpu(inputs["x"]))
    print(f"{row.what}: {gpu.seconds[0]:.2f} s, and {gpu.seconds[1]:.2f} s on the CPU", file=sys.stderr)
    return report.to_dict()


_ROWS = {"x": (4096, 4096)}
_PROBLEMS = {
    "compare": (torch.clone, None, _ROWS, "float32", None),
    "softmax": (partial(torch.softmax, dim=-1), "softmax", _ROWS, "float16", None),
    "matmul": (torch.matmul, "matmul", dict.fromkeys("ab", (2048, 2048)), "bfloat16", None),
    "attention": (_attention, "attention", dict.fromkeys("qkv", (4, 1024, 64)), "float16", {"causal": True}),
    "an MLP": (_mlp, _mlp, {"x": (512, 1024), "up": (1024, 2048), "down": (2048, 1024)}, "float32", None),
}
ROWS = [
    Row(
        f"on the device as on the CPU: {name}{', one wrong element' * is_fault}",
        partial(
            _run, **dict(zip(("kernel", "reference", "shapes", "dtype", "params"), problem, strict=True))
        ),
        "a simulated device",
        is_fault=is_fault,
    )
    for name, problem in _PROBLEMS.items()
    for is_fault in (False, True)
]
