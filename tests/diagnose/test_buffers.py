from dataclasses import replace

import numpy as np

import ulpwatch
from tests.diagnose.samples import causes, findings, normal
from ulpwatch.diagnose.buffers import with_buffer_findings


def test_unwritten_is_given_once_with_the_count_from_the_buffer():
    expected = normal(33, 47)
    actual = expected.copy()
    actual[:, 32:] = np.inf
    found = findings(with_buffer_findings(ulpwatch.compare(actual, expected), 495))
    assert causes(found) == ["unwritten", "tail"]
    assert found[0][1].startswith("495 of 1,551 elements still hold the poison")


def test_a_lone_infinity_in_a_poisoned_buffer_is_unwritten():
    expected = normal(33, 47)
    actual = expected.copy()
    actual[4, 4] = np.inf
    assert causes(findings(with_buffer_findings(ulpwatch.compare(actual, expected), 1))) == [
        "unwritten",
        "sparse",
    ]


def test_a_proven_cause_replaces_unknown():
    report = ulpwatch.compare(normal(9, 9), normal(9, 9, seed=1))
    assert causes(findings(report)) == ["unknown"]
    assert causes(findings(with_buffer_findings(replace(report, modified_inputs=["a"]), 0))) == [
        "input_modified"
    ]
