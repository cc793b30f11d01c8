import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import drift as simulated
from ulpwatch_server.history.drift import WINDOW, Drift, Observation, find_drift, may_drift


def seeded(*errors):
    return [Observation(error, error / 4, 4096, "fixed") for error in errors]


def varying(*errors, elements=4096):
    return [Observation(error, error / 4, elements, str(number)) for number, error in enumerate(errors)]


def drifts_at(series):
    return [at for at, current in enumerate(series) if find_drift(series[:at], current)]


def test_a_doubled_error_on_the_same_inputs_is_drift_after_one_commit():
    first, second = seeded(1e-7, 2e-7)
    assert find_drift([first], second) == Drift("max_abs", 1e-7, 2e-7)
    assert drifts_at(seeded(1e-7, 1.9e-7)) == []
    assert drifts_at(seeded(*(float(np.float32(1 + error)) - 1 for error in (1e-3, 2e-3)))) == [1]


def test_a_lasting_rise_is_reported_once_and_a_second_rise_again():
    assert drifts_at(seeded(1, 1, 3, 3, 3.1, 3, 7, 7)) == [2, 6]
    assert drifts_at(varying(*[1, 1.02, 0.98] * 3, *[3, 3.1, 2.9] * 3, 9, 9.2)) == [9, 18]


def test_small_steps_add_up():
    series = seeded(1, 1.3, 1.3, 1.7, 2.2, 2.3)
    assert drifts_at(series) == [4]
    assert find_drift(series[:4], series[4]).before == 1


def test_losing_an_improvement_is_drift():
    assert drifts_at(seeded(8, 8, 1, 1, 8)) == [4]


def test_an_exact_output_that_becomes_inexact_has_drifted_without_bound():
    first, second = seeded(0, 1e-9)
    assert find_drift([first], second).factor == math.inf
    assert drifts_at(varying(0, 0, 1e-9)) == [2]
    assert drifts_at(varying(0, 0, 1e-9, elements=1)) == []


def test_one_bad_element_shows_in_the_maximum_alone():
    assert find_drift(seeded(1), Observation(5, 0.26, 4096, "fixed")) == Drift("max_abs", 1, 5)


def test_new_fixed_inputs_set_a_new_level():
    assert drifts_at([*seeded(1, 1, 1), *[Observation(50, 12, 4096, "larger")] * 3]) == []
    assert drifts_at(varying(1, 50)) == []


def test_unknown_inputs_are_not_taken_for_the_same():
    unknown = [each._replace(inputs_digest=None) for each in seeded(1, 2, 100)]
    assert drifts_at(unknown) == [2]


def test_a_kernel_that_jitters_is_judged_by_its_own_noise():
    assert drifts_at(seeded(1, 1.9, 1.1, 1.8, 1, 1.7, 0.9, 1.9, 1, 2.1, 1, 5)) == [11]


figures = st.none() | st.floats(0, math.inf)
observations = st.builds(
    Observation, figures, figures, st.none() | st.integers(0, 10**6), st.sampled_from([None, "a", "b"])
)


@given(st.lists(observations, max_size=WINDOW + 5), observations)
def test_any_figures_give_a_rise_or_nothing(earlier, current):
    drift = find_drift(earlier, current)
    assert drift == find_drift(earlier[-WINDOW:], current)
    assert drift is None or (drift.factor > 1 and may_drift(earlier[-1], current))


@pytest.mark.parametrize("kind", simulated.KINDS)
def test_simulated_histories_of_a_real_kernel(kind):
    kernel = simulated.KERNELS["sum of lognormals, 256 outputs"]
    histories = list(simulated.simulate(kernel, kind, 10, np.random.default_rng(1)))
    assert simulated.false_alarms(find_drift, histories) <= 0.005
    assert simulated.detected(find_drift, histories, 4) >= 0.98
