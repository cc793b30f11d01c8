"""Passes a small comparison on its verdict alone, which takes a fraction of the time of its report.

Most assertions are small and pass, and nobody reads their reports.
"""

from collections.abc import Sequence

import numpy as np

from ulpwatch.rules.base import ElementRule, Rule
from ulpwatch.rules.closeness import AllClose, Exact, Ulp
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.compared import SAMPLE_ELEMENTS, ComparedTensors
from ulpwatch.tensors.dtypes import Array, is_integer
from ulpwatch.tensors.rounding import keep_subnormals

# The report holds copies of the tensors until it is read.
_MOST_ELEMENTS = 2**16
# These pass exactly when they accept every element. A plugin's subclass might not.
_PLAIN_RULES = frozenset({AllClose, Exact, Ulp})


def is_small_pass(actual: Array, expected: Array, rules: Sequence[Rule]) -> bool:
    """Asks the same `fit` and `judge` as the scan does. If False, the scan must decide."""
    if not (0 < actual.size <= _MOST_ELEMENTS and _PLAIN_RULES.issuperset(map(type, rules))):
        return False
    # No tolerance rejects equal integers.
    if is_integer(actual.dtype) and actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes():
        return True
    compared = ComparedTensors(actual, expected)
    with keep_subnormals(), np.errstate(all="ignore"):
        return all(isinstance(rule, ElementRule) and _passes(rule, compared) for rule in rules)


def _passes(rule: ElementRule, compared: ComparedTensors) -> bool:
    if compared.actual.size > SAMPLE_ELEMENTS:
        return _accepts(rule.fit(compared), compared.at(None))
    if isinstance(rule, AllClose) and _accepts(rule.fit(compared, room_for_sums=False), compared.sample):
        return True
    return _accepts(rule.fit(compared), compared.sample)


def _accepts(rule: ElementRule, block: Block) -> bool:
    return bool(np.count_nonzero(rule.judge(block)[1]) == block.actual.size)
