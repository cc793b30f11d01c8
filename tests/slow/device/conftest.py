import logging

import pytest

from ulpwatch.execution import placement


@pytest.fixture
def gpu(torch, monkeypatch, caplog):
    """The real one if there is one, as under `make gpu`. Tensors of any size stay on it."""
    from benchmarks.gpu.placement import any_gpu

    monkeypatch.setattr(placement, "FEWEST_ELEMENTS", 1)
    caplog.set_level(logging.INFO, "ulpwatch")
    with any_gpu(torch.cuda.is_available()) as found:
        yield found


@pytest.fixture
def simulated(gpu):
    if not gpu.simulation:
        pytest.skip("only the simulated GPU counts and limits its memory")
    return gpu.simulation
