import numpy as np
import pytest

from tests.kernels import add_case, plans
from ulpwatch.execution.inputs import make_tensor
from ulpwatch.inputs.tensile import PATTERNS
from ulpwatch.tensors.dtypes import widen
from ulpwatch.tensors.identity import tensor_id

COLUMN_MAJOR_NUMBERS = np.array([[0, 2, 4], [1, 3, 5]])


def made(init, dtype="float32", shape=(2, 3)):
    tensor = {"shape": list(shape), "strides": [1, shape[0]], "init": init}
    return make_tensor(
        plans(add_case(dtype=dtype, inputs={"a": tensor, "b": tensor}))[0], "a", {}.__getitem__
    )


FIXED = {
    "Zero": 0,
    "One": 1,
    "Two": 2,
    "NegOne": -1,
    "Max": np.finfo(np.float32).max,
    "DenormMin": 2.0**-149,
    "DenormMax": 2.0**-126 - 2.0**-149,
    "NaN": np.nan,
    "Inf": np.inf,
    "BadInput": np.nan,
    "BadOutput": np.inf,
    "SerialIdx": COLUMN_MAJOR_NUMBERS,
    "SerialDim0": [[0], [1]],
    "SerialDim1": [0, 1, 2],
    "Identity": np.eye(2, 3),
    "TrigSin": np.sin(COLUMN_MAJOR_NUMBERS),
    "TrigCos": np.cos(COLUMN_MAJOR_NUMBERS),
    "TrigAbsSin": np.abs(np.sin(COLUMN_MAJOR_NUMBERS)),
    "TrigAbsCos": np.abs(np.cos(COLUMN_MAJOR_NUMBERS)),
}
# Stored results regenerate their inputs, so these may never change.
PINNED = {
    "Random": "31a976ff890fe5e7",
    "RandomNarrow": "38486b510f93a41a",
    "RandomNegPosLimited": "cac82e2a5453023e",
}


@pytest.mark.parametrize("init", FIXED)
def test_fixed_patterns(init):
    np.testing.assert_array_equal(made(init), np.broadcast_to(np.float32(FIXED[init]), (2, 3)))


@pytest.mark.parametrize("init", PINNED)
def test_random_patterns_are_pinned(init):
    assert tensor_id(made(init))[:16] == PINNED[init]


def test_every_pattern_is_covered():
    assert len(FIXED) + len(PINNED) == len(PATTERNS)


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [("float32", 100), ("float64", 1000), ("bfloat16", 3), ("int8", 3), ("complex64", 100)],
)
def test_random_is_whole_numbers_in_the_dtypes_range(dtype, limit):
    values = widen(made("Random", dtype, (200, 200))).view(np.float64)
    assert np.unique(values).tolist() == list(range(-limit, limit + 1))


def test_narrow_and_limited_ranges():
    exponents = np.frexp(made("RandomNarrow", shape=(100, 100)))[1] - 1
    assert (exponents.min(), exponents.max()) == (-100, 0)
    assert 0.99 < np.abs(made("RandomNegPosLimited", shape=(100, 100))).max() <= 1
    assert made("Max", "int64")[0, 0] == 2**63 - 1
