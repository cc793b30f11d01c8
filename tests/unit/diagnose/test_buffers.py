"""The rest of these causes take a launch, and are in tests/backends/test_buffer_findings.py."""

from dataclasses import replace

import ulpwatch
from tests.unit.diagnose.samples import causes, findings, normal
from ulpwatch.diagnose.causes.buffers import with_buffer_findings


def test_a_proven_cause_replaces_unknown():
    report = ulpwatch.compare(normal(9, 9), normal(9, 9, seed=1))
    assert causes(findings(report)) == ["unknown"]
    assert causes(findings(with_buffer_findings(replace(report, modified_inputs=["a"])))) == [
        "input_modified"
    ]
