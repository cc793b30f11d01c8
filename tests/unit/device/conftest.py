import logging
from dataclasses import replace

import numpy as np
import pytest

from ulpwatch.execution import placement
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.tensors.convert import as_torch


class Gpu:
    """Puts tensors on the simulated GPU, and notes what each check gave there."""

    def __init__(self, mode, device, caplog):
        self.mode, self.device, self.caplog, self.reports = mode, device, caplog, []

    def __call__(self, values):
        if isinstance(values, dict):
            return {name: self(x) for name, x in values.items()}
        return (as_torch(values) if isinstance(values, np.ndarray) else values).to(self.device)

    def assert_agrees(self, function, *args, tolerance=1e-4, **options):
        """The reports that the GPU itself gave, pass or fail, are those of the CPU. Returns the call's."""
        self.reports.clear()
        with without_diagnosis():
            found = function(*args, **options)
            wanted = function(*args, **options, reference_device="cpu")
        assert self.reports, self.caplog.text
        on_cpu = [x for x in (wanted, *wanted.parts.values()) if not x.shows]
        for ours, theirs in zip(self.reports[0], on_cpu, strict=True):
            assert_same(ours.to_dict(), replace(theirs, parts={}).to_dict(), tolerance)
            np.testing.assert_allclose(ours.heatmap.cells, theirs.heatmap.cells, 10 * tolerance, 1e-5)
        assert found.status == wanted.status
        return found


def assert_same(found, wanted, tolerance, path="report"):
    if isinstance(wanted, dict | list):
        assert len(found) == len(wanted), path
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_same(found[key], wanted[key], tolerance, f"{path}.{key}")
    elif isinstance(wanted, float):
        assert found == pytest.approx(wanted, tolerance, 1e-13), path
    else:
        assert found == wanted, path


@pytest.fixture
def gpu(torch, monkeypatch, caplog):
    from tests.unit.device.simulated_gpu import DEVICE, SimulatedGpu

    def noting(check, groups, first):
        def noted(*tensors):
            checked = check(*tensors)
            found.reports.append([x.report for x in checked.values()])
            return checked

        return passed_on_device(noted, groups, first)

    passed_on_device = placement._passed_on_device
    monkeypatch.setattr(placement, "_passed_on_device", noting)
    monkeypatch.setattr(placement, "has_float64", lambda device: device == DEVICE)
    monkeypatch.setattr(placement, "FEWEST_ELEMENTS", 1)
    caplog.set_level(logging.INFO, "ulpwatch")
    with SimulatedGpu() as mode:
        yield (found := Gpu(mode, DEVICE, caplog))
