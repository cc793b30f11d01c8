"""Arithmetic narrower than declared, and the declaration under which the output would pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.causes.values import fitted
from ulpwatch.diagnose.failure import median
from ulpwatch.diagnose.hypothesis import NARROW, Hypothesis, length, resembles
from ulpwatch.diagnose.op_causes.dots import Dots
from ulpwatch.diagnose.op_causes.families import Family, is_smooth, stages_of
from ulpwatch.diagnose.op_causes.intermediates import Stage
from ulpwatch.diagnose.op_causes.norms import NormRows, SoftmaxRows
from ulpwatch.diagnose.op_slice import Crop
from ulpwatch.diagnose.wording import finding
from ulpwatch.errors import InputError
from ulpwatch.ops import bind_op
from ulpwatch.ops.attention import Attention
from ulpwatch.reference import OpCall, compute_reference
from ulpwatch.report.model import Finding
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import Rule
from ulpwatch.scan.judge import judge
from ulpwatch.scan.vacuous_pass import withhold_vacuous_pass
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, is_integer, widen
from ulpwatch.tensors.rounding import round_to, spacing

_OPERANDS = {"tf32": replace(FORMATS[DTYPES["float32"]], fraction_bits=10)} | {
    name: FORMATS[DTYPES[name]] for name in NARROW
}
# From the one that loosens the check least.
_DECLARATIONS: dict[str, dict[str, str | bool]] = {
    "fast_math is": {"fast_math": True},
    "a float32 accumulator is": {"accumulate": "float32"},
    "tf32 inputs are": {"inputs": "tf32"},
    "bfloat16 inputs are": {"inputs": "bfloat16"},
    "a float16 accumulator is": {"accumulate": "float16"},
    "a bfloat16 accumulator is": {"accumulate": "bfloat16"},
}
# How far an op other than a dot product may plausibly magnify one rounding.
_AMPLIFIED = 32
# A problem within these many values and multiplications is judged again whole.
_WHOLE_VALUES = 2**20
_WHOLE_PRODUCTS = 2**28


def _ties_away(steps: Array) -> Array:
    """As a GPU converts to tf32."""
    return np.asarray(np.trunc(steps + np.copysign(0.5, steps)))


def rounded_operands(crop: Crop) -> Iterator[Hypothesis]:
    aside = crop.op.index_inputs + crop.op.side_inputs
    operands = {name: x for name, x in crop.wide.items() if name not in aside}
    for name, form in _OPERANDS.items():
        steps = {key: spacing(x, form) for key, x in operands.items()}
        inexact = {key: x / steps[key] for key, x in operands.items()}
        inexact = {key: x for key, x in inexact.items() if np.any(np.rint(x) != x)}
        ways = [("rounded", np.rint), ("truncated", np.trunc)] + [("rounded", _ties_away)] * (name == "tf32")
        for verb, rounding in ways if inexact else ():
            changed = {key: rounding(x) * steps[key] for key, x in inexact.items()}
            clause = f"the output matches inputs {verb} to {name}"
            yield Hypothesis("low_precision", clause, crop.predict(None, **changed), 1 + (name == "float16"))


@dataclass(frozen=True)
class Narrowing:
    crop: Crop
    family: Family | None
    posed: OpCall

    def confirmed(self, clause: str) -> Finding:
        """The finding for a hypothesis that matched, with the declaration that passes if there is one."""
        kind = "accumulator" if "accumulator" in clause else "inputs"
        named = [
            words for words in _DECLARATIONS if set(words.split()) & set(clause.split()) & set(_OPERANDS)
        ]
        order = dict.fromkeys([*sorted(named, key=lambda words: kind not in words), *_DECLARATIONS])
        passing = next((words for words in order if self._passes(words)), None)
        if passing is None:
            return finding("low_precision", clause, self.crop.examined)
        return self._finding(passing, f": {clause}")

    @cached_property
    def stages(self) -> list[Stage]:
        return list(stages_of(self.crop, self.family))

    @cached_property
    def operands(self) -> list[Hypothesis]:
        hypotheses = list(rounded_operands(self.crop))
        if (name := self._format_of_output) is None:
            return hypotheses
        return hypotheses + [
            x._replace(
                clause=x.clause.replace("inputs", "inputs and results"),
                prediction=widen(round_to(x.prediction, DTYPES[name])),
            )
            for x in hypotheses
            if x.clause.endswith(f"rounded to {name}")
        ]

    @cached_property
    def accumulators(self) -> list[Hypothesis]:
        """The sums repeated in each narrower format."""
        if not isinstance(self.family, Dots | SoftmaxRows | NormRows):
            return []
        return [
            Hypothesis("low_precision", f"the errors follow those of a {name} accumulator", result, 4)
            for name in (NARROW if self.crop.points.dtype == np.float64 else NARROW[:2])
            for result in self.family.accumulated(name)
        ]

    def emulated(self) -> Finding | None:
        """The kernel may order its sums otherwise, or round more than the inputs, so near is enough."""
        points = self.crop.points
        near = [x for x in self.operands + self.accumulators if resembles(points, x.prediction)]
        if not near:
            return None
        clause = min(near, key=lambda x: length(points, x)).clause
        return self.confirmed(clause.replace("the output matches", "the errors follow those of"))

    def by_size(self) -> Finding | None:
        """Errors that are everywhere, as large as a narrower format's, and within what that allows."""
        points = self.crop.points
        if is_integer(points.dtype) or not points.block.finite[points.wrong].all() or len(points) < 4:
            return None
        # A correct kernel's noise is everywhere too, so only errors comparable to the rejected ones count.
        share = np.mean(points.excess > median(points.excess[points.wrong]) / 32)
        if share < 0.2 or (not self._under_auto and self._judged({}, [Auto()])):
            return None
        # Rounding errors look random. A steady trend may come from a fast function, but from no format.
        steady = is_smooth(self.crop) or any(resembles(points, x.prediction) for x in fitted(points))
        # Nor does a narrow format make every value larger.
        grown = (np.abs(points.actual) > np.abs(points.reference))[points.wrong]
        steady = steady or (len(grown) >= 16 and grown.mean() > 0.95 and np.ptp(points.reference) > 0)
        for words, change in _DECLARATIONS.items():
            if ("fast_math" in change or not steady) and self._plausible(change) and self._passes(words):
                return self._finding(words, "")
        return None

    def _plausible(self, change: dict[str, str | bool]) -> bool:
        """A declaration allows far more than the format typically costs, so passing alone proves little."""
        points, name = self.crop.points, change.get("accumulate", change.get("inputs"))
        if not isinstance(name, str):
            return True
        held = self._format_of_output
        if held and (name != held or "inputs" in change):
            return False
        # No kernel with a bfloat16 output gives up its range for a float16 accumulator.
        if (name, points.dtype.name) == ("float16", "bfloat16"):
            return False
        if not isinstance(self.family, Dots):
            error, size = (np.nansum(np.abs(x)) for x in (points.block.error, points.reference))
            return bool(error < _AMPLIFIED * _OPERANDS[name].unit_roundoff * size)
        least, most = (bound * _OPERANDS[name].unit_roundoff for bound in self.family.roundings())
        ratios = (points.block.error / bound for bound in (least, most + points.half_step))
        low, high = (math.sqrt(np.nansum(x**2) / np.sum(~np.isnan(x))) for x in ratios)
        # Unlike an accumulator, rounded operands cost no more in a longer sum.
        return low > 0.1 and (low if "inputs" in change else high) < 1.5

    @cached_property
    def _format_of_output(self) -> str | None:
        """The narrower format that every value of the output fits, as if copied from such an accumulator."""
        points = self.crop.points
        for name in NARROW:
            fits = np.array_equal(widen(round_to(points.actual, DTYPES[name])), points.actual)
            if fits and DTYPES[name].itemsize < points.dtype.itemsize:
                return name
        return None

    def _finding(self, words: str, reason: str) -> Finding:
        subject = "it passes" if self._under_auto else "it passes auto"
        examined = None if self._whole else self.crop.numbers.size
        return finding("low_precision", f"{subject} if {words} declared{reason}", examined)

    @cached_property
    def _under_auto(self) -> bool:
        """Whether only auto failed. Other rules do not loosen with the declared precision."""
        return all(check.passed or check.rule == Auto.name for check in self.crop.failure.report.checks)

    @cached_property
    def _whole(self) -> bool:
        bound_op, inputs, size = self.posed.bound_op, self.posed.inputs, self.crop.failure.actual.size
        terms = bound_op.dot_length or 1
        if isinstance(bound_op.op, Attention):
            # Each score costs an exponential, as much as some hundreds of products.
            terms = inputs["k"].shape[-2] * 512 // inputs["v"].shape[-1]
        values = 4 * size + sum(x.size for x in inputs.values())
        return values <= _WHOLE_VALUES and size * terms <= _WHOLE_PRODUCTS

    def _passes(self, words: str) -> bool:
        change = _DECLARATIONS[words]
        if all(getattr(self.posed.bound_op.precision, key) == value for key, value in change.items()):
            return False
        return self._judged(change, self.posed.rules if self._under_auto else [Auto()])

    def _judged(self, change: dict[str, str | bool], rules: Sequence[Rule]) -> bool:
        crop, posed = self.crop, self.posed
        op, inputs = call = crop.whole if self._whole else crop.call
        try:
            bound_op = bind_op(op, call.types, posed.bound_op.precision.model_copy(update=change))
            request = replace(posed.request, precision=bound_op.precision)
            solution = compute_reference(bound_op, inputs, rules, request)
        except InputError:
            # The op's own parameters rule this declaration out.
            return False
        actual: Array = crop.failure.actual if self._whole else crop.stored.reshape(bound_op.output_shape)
        declared = OpCall(bound_op, inputs, rules, request)
        return withhold_vacuous_pass(judge(actual, *solution), solution, declared, None).passed
