"""From two tensors and their checks to a report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ulpwatch.errors import InputError, MismatchError
from ulpwatch.report.heatmap import HeatmapPainter, SamplePainter
from ulpwatch.report.model import Caveat, Mismatch, Report
from ulpwatch.rules.base import Rule
from ulpwatch.scan.scanner import scan
from ulpwatch.scan.sensitivity import sensitivity, vacuous_warning
from ulpwatch.tensors.compared import ComparedTensors, lazy_take
from ulpwatch.tensors.dtypes import (
    Array,
    DType,
    Index,
    dtype_of,
    format_of,
    is_complex,
    is_integer,
    name_of,
    python_values,
)
from ulpwatch.tensors.layout import TensorType


def check_comparable(actual: TensorType, expected: TensorType, role: str = "expected") -> None:
    if actual.shape != expected.shape:
        raise MismatchError(
            f"shapes must be equal, and nothing is broadcast: actual is {list(actual.shape)}, "
            f"{role} is {list(expected.shape)}"
        )
    if is_complex(expected.dtype) and not is_complex(actual.dtype):
        raise InputError(f"{role} is complex, but actual is {actual.dtype.name}")


def judge(
    actual: Array,
    expected: Array,
    rules: Sequence[Rule],
    aux_tensors: Mapping[str, Array],
    index: Index | None = None,
    probes: bool = True,
) -> Report:
    """Scans the tensors with these resolved rules, and builds the report, apart from its findings.

    With `index`, only those elements are judged, and the reference and `aux_tensors` hold just those.
    Without `probes`, the caller says what the checks could have caught.
    """
    dtype, shape = dtype_of(actual), actual.shape
    painter = HeatmapPainter(shape) if index is None else SamplePainter(shape, index)
    actual = actual if index is None else lazy_take(actual, index)
    found = scan(ComparedTensors(actual, expected, aux_tensors, index), rules, painter)
    with np.errstate(all="ignore"):
        verdicts = [rule.conclude(evidence) for rule, evidence in zip(rules, found.evidence, strict=True)]
        checks = list(zip(rules, found.evidence, verdicts, strict=True)) if probes else []
        smallest = sensitivity(checks)
        vacuous = vacuous_warning(checks, smallest)
    worst = [] if all(verdict.passed for verdict in verdicts) else found.worst
    if any(verdict.failures for verdict in verdicts):
        worst = [(severity, number) for severity, number in worst if severity > 1]
    warnings = _tensor_caveats(actual.size, dtype, dtype_of(expected))
    for rule, verdict in zip(rules, verdicts, strict=True):
        warnings += rule.caveats(dtype, verdict, found.stats)
    mismatches = [_mismatch(actual, expected, severity, number) for severity, number in worst]
    if index is not None:
        mismatches = [
            replace(entry, index=tuple(int(axis[entry.index]) for axis in index)) for entry in mismatches
        ]
    warnings += vacuous
    return Report(
        shape,
        name_of(dtype),
        found.stats,
        verdicts,
        mismatches,
        found.heatmap,
        warnings,
        sensitivity=smallest,
    )


def _mismatch(actual: Array, expected: Array, severity: float, number: int) -> Mismatch:
    index = tuple(int(position) for position in np.unravel_index(number, actual.shape))
    found, wanted = (python_values(np.asarray(tensor[index])) for tensor in (actual, expected))
    return Mismatch(index, found, wanted, severity)


def _tensor_caveats(size: int, actual: DType, expected: DType) -> list[Caveat]:
    if size == 0:
        return [Caveat("empty", "The tensors are empty, so no element was judged.")]
    if is_integer(actual) or is_integer(expected):
        return []
    if format_of(expected).fraction_bits >= format_of(actual).fraction_bits:
        return []
    message = (
        f"Expected ({expected.name}) is less precise than actual ({actual.name}), whose dtype sets the "
        "tolerances. Are they swapped?"
    )
    return [Caveat("narrow_reference", message)]
