import numpy as np
import pytest

import ulpwatch
from tests.vectors import each_case
from ulpwatch.tensors.layout import Layout


@each_case("sampling")
def test_the_sample_is_tensiles(case):
    params, expected = case["params"], case["expected"]
    layout = Layout.strided(tuple(params["sizes"]), tuple(params["strides"]))
    offsets = layout.view(np.arange(layout.span))
    report = ulpwatch.compare(
        offsets, offsets, elements_to_validate=params["elements_to_validate"], print_valids=True
    ).to_dict()
    entries = report["listing"]["entries"] if report["listing"] else []
    assert layout.allocated == expected["allocated"]
    assert (report["sampling"] or {"step": 1})["step"] == expected["step"]
    assert [entry["number"] for entry in entries] == expected["numbers"]
    assert (
        [entry["offset"] for entry in entries]
        == [entry["actual"] for entry in entries]
        == expected["offsets"]
    )
    assert report["stats"]["count"] == len(entries)


def test_a_sampled_mismatch_has_its_place_in_the_whole_tensor():
    expected = np.ones((10, 10), np.float32)
    actual = expected.copy()
    actual[2, 2] = actual[2, 3] = 5
    report = ulpwatch.compare(actual, expected, elements_to_validate=10)
    assert [entry["index"] for entry in report.to_dict()["mismatches"]] == [[2, 2]]
    assert np.argwhere(report.heatmap.cells > 1).tolist() == [[2, 2]]
    assert np.isnan(report.heatmap.cells[2, 3])
    assert "Only 10 of 100 elements" in report.summary()


def test_zero_elements_is_no_verdict():
    assert ulpwatch.compare([1.0], [2.0], [{"rule": "rms"}], elements_to_validate=0).status == "unchecked"


@pytest.mark.parametrize(
    ("settings", "numbers", "omitted"),
    [
        ({"print_max": -1}, [1, 4], 0),
        ({"print_max": 1}, [1], 1),
        ({"print_max": 0}, [], 2),
        ({"print_valids": True, "print_max": 3}, [0, 1, 2], 3),
    ],
)
def test_the_listing_is_in_memory_order_and_its_cap_changes_no_count(settings, numbers, omitted):
    actual = np.asfortranarray([[0, 0, 9], [5, 0, 0]], np.float32)
    report = ulpwatch.compare(actual, np.zeros((2, 3)), [{"rule": "almost_equal"}], **settings).to_dict()
    assert [(entry["number"], entry["match"]) for entry in report["listing"]["entries"]] == [
        (n, n not in (1, 4)) for n in numbers
    ]
    assert (report["listing"]["omitted"], report["checks"][0]["failures"]) == (omitted, 2)
