import numpy as np
import pytest

import ulpwatch
from tests.vectors import answer, each_case, load
from ulpwatch.backends.guards import GuardedBuffer, poison
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.layout import Layout


@each_case("poison")
def test_poison_is_tensiles(case):
    for name, for_output in (("output_poison", True), ("input_poison", False)):
        ours, theirs = poison(DTYPES[case["params"]["dtype"]], for_output), case["expected"][name]
        assert ours.dtype == theirs.dtype
        assert ulpwatch.compare(ours, theirs, [{"rule": "exact"}]).passed


@pytest.mark.parametrize("case", load("guards"), ids=lambda case: case["name"])
def test_zones_are_counted_as_in_tensile(case):
    params, flat = case["params"], case["inputs"]["buffer"]
    layout = Layout.strided(tuple(params["sizes"]), tuple(params["strides"]))
    zones = GuardedBuffer(flat, params["data_offset"], layout, poison(flat.dtype, for_output=True)).examine()
    expected = answer(case, "strict")
    for name, zone in zones.items():
        assert (zone.checked, zone.errors) == (expected[f"{name}_checked"], expected[f"{name}_errors"])


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_a_zero_written_to_any_zone_of_any_dtype_is_seen(dtype):
    buffer = GuardedBuffer.poisoned(dtype, Layout.row_major((2, 3), row_pad=1), for_output=True)
    assert buffer.count_unwritten() == 6
    buffer.tensor[...] = np.ones((2, 3))
    assert [zone.errors for zone in buffer.examine().values()] == [0, 0, 0]
    buffer.flat[[0, buffer.offset + 7, -1]] = 0
    assert [zone.errors for zone in buffer.examine().values()] == [1, 1, 1]
