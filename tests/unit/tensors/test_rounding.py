import numpy as np
import pytest

from ulpwatch.tensors.dtypes import FORMATS, widen
from ulpwatch.tensors.rounding import round_to


@pytest.mark.parametrize(
    "dtype", [x for x, form in FORMATS.items() if form.bits <= 16 and form.is_signed], ids=str
)
def test_rounding_goes_to_the_nearest_value_and_ties_to_even(dtype):
    patterns = np.arange(2 ** (FORMATS[dtype].bits - 1), dtype=f"u{dtype.itemsize}")
    values = widen(patterns.view(dtype))
    values = values[np.isfinite(values)]
    lower, upper = values[:-1], values[1:]
    ties = (lower + upper) / 2
    even = np.where(patterns[: len(ties)] % 2, upper, lower)
    for given, wanted in ((np.nextafter(ties, 0), lower), (ties, even), (np.nextafter(ties, np.inf), upper)):
        np.testing.assert_array_equal(widen(round_to(-given, dtype)), -wanted)
