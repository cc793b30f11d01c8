"""A large sample is gathered in pieces, with the same report."""

import numpy as np
import pytest

import ulpwatch
from ulpwatch.scan import scanner
from ulpwatch.tensors import compared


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
    monkeypatch.setattr(scanner, "BLOCK_ELEMENTS", block)
    chosen = {"elements_to_validate": 700, "print_max": 5}

    def reports():
        compared = ulpwatch.compare(actual, expected, [check], bound, **chosen)
        verified = ulpwatch.verify("exp", {"x": actual}, np.exp(actual) * factor, **chosen)
        return compared.to_dict(), verified.to_dict()

    held = reports()
    monkeypatch.setattr(compared, "HELD_ELEMENTS", 0)
    assert reports() == held
