"""A large sample is gathered in pieces, with the same report."""

import tracemalloc

import numpy as np
import pytest

import ulpwatch
from ulpwatch.scan import scanner as scan
from ulpwatch.tensors import compared as gathering


@pytest.mark.parametrize("factor", [1, 1.5])
@pytest.mark.parametrize("block", [64, 2**16])
@pytest.mark.parametrize(
    "check",
    [
        {"rule": "allclose"},
        {"rule": "allclose", "atol": 99},
        {"rule": "pcc", "min": 0.9},
        {"rule": "tosa_abs_error"},
    ],
)
def test_a_sample_in_pieces_gives_the_same_report(monkeypatch, factor, block, check):
    expected = np.random.default_rng(0).standard_normal((30, 7, 11))
    actual = np.asfortranarray(expected * factor, np.float32)
    bound = np.full(expected.shape, 4.0) if "tosa" in check["rule"] else None
    monkeypatch.setattr(scan, "BLOCK_ELEMENTS", block)
    chosen = {"elements_to_validate": 700, "print_max": 5}

    def reports():
        compared = ulpwatch.compare(actual, expected, [check], bound, **chosen)
        verified = ulpwatch.verify("exp", {"x": actual}, np.exp(actual) * factor, **chosen)
        return compared.to_dict(), verified.to_dict()

    held = reports()
    monkeypatch.setattr(gathering, "HELD_ELEMENTS", 0)
    assert reports() == held


def test_a_large_sample_takes_no_memory_of_its_size():
    actual, expected = (np.broadcast_to(np.float32(value), (4096, 2048)) for value in (1, 2))
    tracemalloc.start()
    report = ulpwatch.compare(actual.copy(), expected, elements_to_validate=2**22)
    peak = tracemalloc.get_traced_memory()[1] - actual.nbytes
    tracemalloc.stop()
    assert report.checks[0].failures > 2**21
    assert peak < 64 * 2**20
