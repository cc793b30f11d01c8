import numpy as np
import pytest

import ulpwatch
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, widen
from ulpwatch.tensors.rounding import round_to


@pytest.mark.parametrize("name", DTYPES)
def test_dlpack_brings_every_dtype_with_its_strides(torch, name):
    values = np.array([[0, 1, 2], [3, 4, 6]])
    array = as_array(torch.tensor(values).to(getattr(torch, name)).T)
    assert array.dtype == DTYPES[name]
    np.testing.assert_array_equal(widen(array), widen(values.T.astype(DTYPES[name])))


def test_pending_gradients_conjugations_and_negations_are_resolved(torch):
    conjugate = torch.tensor([1 + 2j], requires_grad=True).conj()
    ulpwatch.assert_close(conjugate, np.array([1 - 2j]))
    ulpwatch.assert_close(conjugate.imag, np.array([-2.0]))


@pytest.mark.parametrize("dtype", [dtype for dtype in FORMATS if dtype.itemsize <= 2], ids=str)
def test_rounding_goes_to_the_nearest_value_and_ties_to_even(dtype):
    patterns = np.arange(256**dtype.itemsize // 2, dtype=f"u{dtype.itemsize}")
    values = widen(patterns.view(dtype))
    values = values[np.isfinite(values)]
    lower, upper = values[:-1], values[1:]
    ties = (lower + upper) / 2
    even = np.where(patterns[: len(ties)] % 2, upper, lower)
    for given, wanted in ((np.nextafter(ties, 0), lower), (ties, even), (np.nextafter(ties, np.inf), upper)):
        np.testing.assert_array_equal(widen(round_to(-given, dtype)), -wanted)
