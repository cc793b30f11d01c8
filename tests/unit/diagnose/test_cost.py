import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tests.unit.diagnose.samples import normal
from ulpwatch.diagnose.failure import Failure
from ulpwatch.diagnose.findings import diagnose
from ulpwatch.reference import Reference
from ulpwatch.rules.closeness import AllClose
from ulpwatch.scan.judge import judge

RULES = [AllClose(rtol=1e-5, atol=1e-5)]


@pytest.fixture(scope="module")
def expected():
    return normal(2050, 2047)


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        (np.s_[:], "scaled"),
        (np.s_[:, 2032:], "tail"),
        (np.s_[64:128, 512:576], "tile"),
        (np.s_[:, 5::32], "periodic"),
        (([3, 700, 1500, 1999], [900, 4, 1717, 333]), "sparse"),
    ],
)
def test_a_large_tensor_is_diagnosed_in_less_memory_than_it_takes(expected, where, cause):
    actual = expected.copy()
    actual[where] *= 1.5
    failure = Failure(judge(actual, expected, RULES, {}), actual, Reference(expected, RULES, {}), None)
    tracemalloc.start()
    try:
        found = diagnose(failure, None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [finding.cause for finding in found] == [cause]
    assert peak < actual.nbytes
    assert found[0].message.startswith("In a sample of") == (cause in ("scaled", "tail", "periodic"))


def test_a_pass_imports_no_diagnosis():
    program = (
        "import sys, numpy, ulpwatch; x = numpy.ones(4); assert ulpwatch.compare(x, x); "
        "assert ulpwatch.verify('add', {'a': x, 'b': x}, 2 * x); "
        "print([name for name in sys.modules if name.startswith('ulpwatch.diagnose.')])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[]"
