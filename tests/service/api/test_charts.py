import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ulpwatch.html.charts import LinearAxis, LogAxis


def labels(axis):
    return [label for _, label in axis.ticks()]


def test_a_log_axis_spaces_decades_evenly_and_may_point_up():
    axis = LogAxis(1e-6, 1e-2, 200, 0)
    assert axis.ticks() == [(200, "1e-6"), (150, "1e-5"), (100, "1e-4"), (50, "0.001"), (0, "0.01")]


@pytest.mark.parametrize("kind", [LinearAxis, LogAxis])
def test_what_lies_outside_goes_to_the_nearer_end(kind):
    axis = kind(1, 10, 0, 100)
    assert [axis.position(value) for value in (-math.inf, 0, 11, math.inf)] == [0, 0, 100, 100]


def test_ticks_are_round_numbers():
    assert labels(LinearAxis(-0.3, 0.3, 0, 1)) == ["-0.2", "0", "0.2"]
    assert labels(LinearAxis(0, 4096, 0, 1)) == ["0", "1000", "2000", "3000", "4000"]
    assert labels(LogAxis(0.1, 10, 0, 1)) == ["0.1", "0.2", "0.5", "1", "2", "5", "10"]
    assert labels(LogAxis(1e-12, 1e6, 0, 1)) == ["1e-12", "1e-9", "1e-6", "0.001", "1", "1000", "1e6"]


@given(st.data(), st.sampled_from([(LinearAxis, None), (LogAxis, 5e-324)]))
def test_any_range_has_a_few_ticks_in_order(data, choice):
    kind, least = choice
    ends = st.floats(min_value=least, allow_nan=False, allow_infinity=False)
    positions = [at for at, _ in kind(*sorted([data.draw(ends), data.draw(ends)]), 0, 100).ticks()]
    assert 1 <= len(positions) <= 8
    assert positions == sorted(positions)
    assert 0 <= positions[0] <= positions[-1] <= 100
