from dataclasses import replace

import numpy as np
import pytest

import ulpwatch
from tests.vectors import answer, each_case
from ulpwatch.guards import GuardedBuffer, fence, poison
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.layout import Layout


@each_case("poison")
def test_poison_is_tensiles(case):
    for name, for_output in (("output_poison", True), ("input_poison", False)):
        ours, theirs = poison(DTYPES[case["params"]["dtype"]], for_output), case["expected"][name]
        assert ours.dtype == theirs.dtype
        assert ulpwatch.compare(ours, theirs, [{"rule": "exact"}]).passed


@each_case("guards")
@pytest.mark.parametrize("mode", ["strict", "compat"])
def test_an_output_and_its_zones_are_judged_as_in_tensile(case, mode):
    params, flat = case["params"], case["inputs"]["buffer"]
    layout = Layout.strided(tuple(params["sizes"]), tuple(params["strides"]))
    buffer = GuardedBuffer(flat, params["data_offset"], layout, poison(flat.dtype, for_output=True))
    report = ulpwatch.compare(
        buffer.tensor,
        layout.view(case["inputs"]["ref"]),
        [{"rule": "almost_equal"}],
        elements_to_validate=params["elements_to_validate"],
    )
    report = replace(report, guards=buffer.examine(mode == "compat", sampled=report.sampling is not None))
    zones = {
        f"{name}_{key}": getattr(zone, key)
        for name, zone in report.guards.items()
        for key in ("checked", "errors")
    }
    found = {
        "passed": report.passed,
        "compared": report.stats.count,
        "mismatches": report.checks[0].failures,
        **zones,
    }
    assert found == answer(case, mode)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_a_zero_written_to_any_zone_of_any_dtype_is_seen(dtype):
    buffer = GuardedBuffer.surrounded(fence(dtype), Layout.row_major((2, 3), row_pad=1))
    buffer.tensor[...] = np.ones((2, 3))
    assert [zone.errors for zone in buffer.examine().values()] == [0, 0, 0]
    buffer.flat[[0, buffer.offset + 7, -1]] = 0
    assert [zone.errors for zone in buffer.examine().values()] == [1, 1, 1]
