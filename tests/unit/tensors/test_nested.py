"""Tuples, dicts and lists of tensors are compared member by member."""

import numpy as np
import pytest

import ulpwatch
from ulpwatch.report.schema import ReportIn

ONES, TWOS = np.ones(3, np.float32), np.full((2, 2), 2.0)


def test_each_member_has_its_own_dtype_and_tolerance():
    assert ulpwatch.compare((ONES + 1e-6, TWOS), (ONES, TWOS))
    parts = ulpwatch.compare((ONES, TWOS + 1e-6), (ONES, TWOS)).to_dict()["parts"]
    assert {name: (x["dtype"], x["status"]) for name, x in parts.items()} == {
        "0": ("float32", "passed"),
        "1": ("float64", "failed"),
    }


@pytest.mark.parametrize("kind", [tuple, list])
def test_an_index_beside_floats_must_be_exact(kind):
    indices = np.array([2**40, 1, 2])
    assert not ulpwatch.compare(kind([ONES, indices + np.array([1, 0, 0])]), kind([ONES, indices]))


def test_a_small_member_does_not_hide_beside_a_large_one():
    assert not ulpwatch.compare((ONES, 0 * ONES), (ONES, 1e-9 * ONES))
    assert not ulpwatch.compare((1.0, 0.0), (1.0, 1e-9))


def test_nested_members_are_named_by_their_path():
    expected = {"cache": [(ONES, TWOS)], "loss": 0.5, "lse": None, "": ONES}
    with pytest.raises(AssertionError, match=r"1 of 4 parts failed: cache\.0\.1"):
        ulpwatch.assert_close({**expected, "cache": [(ONES, TWOS + 1)]}, expected)
    report = ulpwatch.assert_close(dict(reversed(expected.items())), expected).to_dict()
    assert set(ReportIn.parse(report).parts) == {"cache.0.0", "cache.0.1", "loss", "''"}


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ((ONES,), (ONES, ONES), "only expected has the member 1"),
        ({"a": ONES, "b": None}, {"a": ONES}, "only actual has the member 'b'"),
        ({"a": None}, {"a": ONES}, "a: only actual is None"),
        ({"a": ONES}, ONES, "actual is a dict, but expected is a ndarray"),
        ({0: ONES}, (ONES,), "actual is a dict, but expected is a tuple"),
        ({"a": ONES}, {"a": ONES[:2]}, "a: shapes must be equal"),
    ],
)
def test_another_structure_is_a_failure_that_says_where(actual, expected, message):
    with pytest.raises(AssertionError, match=message) as caught:
        ulpwatch.assert_close(actual, expected)
    assert isinstance(caught.value, ulpwatch.InputError)


def test_names_that_collide_or_never_end_are_refused():
    colliding, endless = {"a.b": ONES, "a": {"b": ONES}}, {}
    endless["self"] = endless
    for members, message in ((colliding, r"both called 'a\.b'"), (endless, "contain themselves")):
        with pytest.raises(ulpwatch.InputError, match=message):
            ulpwatch.compare(members, members)


def test_nothing_to_compare_is_no_pass():
    assert ulpwatch.compare({"a": None}, {"a": None}).status == "unchecked"


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([[1, 2], [3, 4]], [(1, 2), (3, 4)]), (np.stack([ONES, ONES]), (ONES, ONES)), ((1.0,) * 999,) * 2],
)
def test_lists_of_numbers_are_still_one_tensor(actual, expected):
    assert not ulpwatch.assert_close(actual, expected).to_dict()["parts"]


def test_the_dtype_check_and_the_bound_go_by_member():
    with pytest.raises(AssertionError, match="dtypes differ in 1"):
        ulpwatch.assert_close((ONES, ONES), (ONES, ONES.astype(float)), check_dtype=True)
    checks = [{"rule": "tosa_abs_error"}]
    actual, expected = {"y": ONES + 1e-5}, {"y": ONES.astype(float)}
    assert ulpwatch.compare(actual, expected, checks, {"y": np.full(3, 1e3)})
    assert not ulpwatch.compare(actual, expected, checks, {"y": np.ones(3)})
