"""A report does not depend on the size of the scan's blocks."""

import numpy as np
import pytest

import ulpwatch
from tests.contract import assert_holds
from ulpwatch.rules import RULES
from ulpwatch.scan import scanner
from ulpwatch.tensors import compared

PARAMS = {
    "ulp": {"max": 2},
    "pcc": {"min": 0.9},
    "cosine": {"min": 0.9},
    "tosa_ulp": {"ulp": 1},
    "tosa_reduce_product": {"n": 3},
    "tosa_dot_2023": {"ks": 64},
    "tosa_dot_v1": {"abs_bound": 64, "variance_bound": 9},
}
CASES = [(rule, "float32") for rule in RULES if rule != "matrix_unit"]
CASES += [
    (rule, dtype) for rule in ("exact", "allclose", "almost_equal", "rms") for dtype in ("int64", "complex64")
]


def is_close(found, wanted):
    return (
        found == pytest.approx(wanted, rel=1e-9, abs=1e-20) if isinstance(wanted, float) else found == wanted
    )


@pytest.mark.parametrize(("rule", "dtype"), CASES)
@pytest.mark.parametrize("fault", [None, 50, np.nan])
def test_many_small_blocks_give_the_report_of_one(monkeypatch, rule, dtype, fault):
    x = np.random.default_rng(0).standard_normal((9, 31)).astype(np.float32)
    expected = np.exp(x.astype(np.float64))
    actual = expected.astype(dtype)
    if fault:
        actual[[2, 7], [30, 4]] = -9 if dtype == "int64" else fault

    def report():
        if rule == "auto":
            return ulpwatch.verify("exp", {"x": x}, actual)
        bound = expected + 1 if RULES[rule].takes_bound else None
        return ulpwatch.compare(actual, expected, [{"rule": rule, **PARAMS.get(rule, {})}], bound)

    whole = report()
    monkeypatch.setattr(scanner, "BLOCK_ELEMENTS", 29)
    split = report()
    assert_holds(split.to_dict(), whole.to_dict(), "report", is_close)
    np.testing.assert_array_equal(split.heatmap.cells, whole.heatmap.cells)


def test_matrix_unit_counts_and_places_its_failures_across_blocks(monkeypatch):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 31, 31)).astype(np.float16)
    actual = a.astype(np.float32) @ b.astype(np.float32)
    actual[[2, 27], [30, 4]] += [0.25, 64]
    monkeypatch.setattr(scanner, "BLOCK_ELEMENTS", 16)
    monkeypatch.setattr(compared, "_BLOCK_ELEMENTS", 16)
    report = ulpwatch.verify(
        "matmul", {"a": a, "b": b}, actual, None, {"hardware": "h100"}, [{"rule": "matrix_unit"}]
    )
    assert (report.checks[0].failures, report.checks[0].details["worst_index"]) == (2, [27, 4])
