"""The bias test of `auto`: errors that are each allowed, but lean one way."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.error_model.budget import SYSTEMATIC_SHARES, Emulation, repetition_probability, significand_bins
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.ops.base import usable
from ulpwatch.report.model import Verdict
from ulpwatch.rules.base import (
    CheckContext,
    CompiledForm,
    ElementRule,
    EvaluatedOp,
    Evidence,
    Outcome,
    first_beyond,
    first_failure,
)
from ulpwatch.tensors.blocks import Block, ComplexBlock, IntegerBlock, make_block
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import Array, Shape, format_of, widen
from ulpwatch.tensors.parallel import Slicer, map_pieces
from ulpwatch.tensors.rounding import round_to, spacing

# The limit stops falling long before this many elements.
ELEMENTS = 2**15
# With fewer, a mean is too far from normal for its deviation to mean much.
_FEWEST_INDEPENDENT = 16
_STANDARD_ERRORS = 6
# The usual deviation of a correct kernel's errors, in allowances.
_DEVIATION = 1 / 4
# Rounding to nearest leans a little itself, since values are not spread evenly over a step.
_LEAST_LIMIT = 2.0**-8
# The share of a kernel's outputs that may differ from those of its emulation.
_MISPREDICTED = 1 / 16
# Where a correct kernel's shared error is below this share of a step, the direction of rounding shows.
_SHARP = 1 / 8


class Bias(NamedTuple):
    """In allowances. `sensitivity` is the uniform relative error that would take the value to the limit."""

    value: float
    limit: float
    sensitivity: float


def measure_bias(block: Block, allowance: Array) -> Bias | None:
    """The mean error beyond what a correct kernel's elements may share, or None if too few differ."""
    systematic_error = block.aux_tensors.get("systematic_error", block.aux_tensors["noise"])
    repeated = (
        float(block.aux_tensors["repetition"][0])
        if "repetition" in block.aux_tensors and systematic_error.size
        else 0.0
    )
    if isinstance(block, IntegerBlock):
        return None
    if isinstance(block, ComplexBlock):
        block, allowance, systematic_error = (
            _as_real(block),
            np.tile(allowance, 2),
            np.tile(systematic_error, 2),
        )
    form, reference = format_of(block.actual.dtype), block.wide_expected
    # A reference that is zero, or may be rounded to the end of the range, cannot show a lean.
    usable = (
        block.finite
        & (reference != 0)
        & (np.abs(reference) + systematic_error < form.largest)
        & (allowance > 0)
    )
    # Elements that may share a large error would drown out the others.
    sharp = usable & (systematic_error < _SHARP * spacing(reference, form))
    subsets = [usable] if np.array_equal(sharp, usable) else [usable, sharp]
    found = [
        _measured(block.subset(x), allowance[x], systematic_error[x], repeated) for x in subsets if x.any()
    ]
    biases = [bias for bias in found if bias]
    if not biases:
        return None
    worst = max(biases, key=lambda bias: bias.value / bias.limit)
    return worst._replace(sensitivity=min(bias.sensitivity for bias in biases))


def predicts(block: Block) -> bool:
    """Whether nearly every output is the rounded reference, give or take `systematic_error`."""
    above, below = _leans(block, np.ones(()), block.aux_tensors["systematic_error"])[:2]
    return bool(np.mean((above > 0) | (below > 0)) <= _MISPREDICTED)


def _measured(block: Block, allowance: Array, systematic_error: Array, repeated: float) -> Bias | None:
    form = format_of(block.actual.dtype)
    bins = significand_bins(block.wide_expected)
    binned = repetition_probability(np.bincount(bins))
    repeated = max(repeated, binned)
    if repeated * _FEWEST_INDEPENDENT > 1:
        return None
    leans, widening = _leans(block, allowance, systematic_error), math.sqrt(repeated / binned)
    most = _STANDARD_ERRORS * max(_DEVIATION, float(leans[0].std())) * math.sqrt(repeated)
    tests = [(float(lean.mean()), _limit(lean, bins, widening, most)) for lean in leans]
    value, limit = max(tests, key=lambda test: test[0] / test[1])
    least = _least_caught(spacing(block.wide_expected, form) / allowance, repeated, widening, most)
    caught = (least + np.mean(systematic_error / allowance)) / np.mean(
        np.abs(block.wide_expected) / allowance
    )
    return Bias(max(value, 0.0), limit, float(caught))


def _leans(block: Block, allowance: Array, systematic_error: Array) -> list[Array]:
    """Each error upwards, downwards, away from zero and towards it."""
    reference, actual = block.wide_expected, block.wide_actual
    # Rounding keeps order, so measuring from these ends makes ties harmless.
    low, high = (
        widen(round_to(reference + shift, block.actual.dtype))
        for shift in (-systematic_error, systematic_error)
    )
    above, below = (actual - high) / allowance, (low - actual) / allowance
    return [above, below, np.where(reference > 0, above, below), np.where(reference > 0, below, above)]


def _limit(lean: Array, bins: Array, widening: float, most: float) -> float:
    """The standard error is taken over bins, since elements with like references may err alike."""
    error = math.sqrt(np.square(np.bincount(bins, lean)).sum()) / lean.size
    return max(_LEAST_LIMIT, min(_STANDARD_ERRORS * error * widening, most))


def _least_caught(steps: Array, repeated: float, widening: float, most: float) -> float:
    """The mean that reaches its own limit, where it comes of some elements being one step off."""
    room = 1 / _STANDARD_ERRORS**2 - repeated
    least = widening**2 * float(steps.mean()) / (steps.size * room) if room > 0 else most
    return max(_LEAST_LIMIT, min(least, most))


def _as_real(block: ComplexBlock) -> Block:
    real, imaginary = block.parts
    return make_block(
        np.concatenate([real.actual, imaginary.actual]),
        np.concatenate([real.expected, imaginary.expected]),
        {},
    )


# MERGED: The derived tolerance. docs/explanation/tolerance.md explains it; each op supplies its own noise.


_OUT_OF_RANGE = (
    "Some outputs differ where a partial result leaves the accumulator's range in a usual order of the "
    "operations. A correct kernel may give those too. Use inputs nearer to 1."
)


class Auto(ElementRule):
    """Actual is the rounded reference, or within half a step of the output plus twice the op's noise.

    The inequality is strict, since the value below a power of two is only half a step away. Infinity counts
    as the step after the largest value. If every element passes, their errors must not lean one way.

    Only the aid `noise` is needed. The others say what it is made of, as `Budget` does.
    """

    name = "auto"
    judges_whole: ClassVar[bool] = True
    # Each costs as much as the reference, so they are computed only to explain a lean.
    _emulations: Callable[[Slicer], Iterator[Emulation]] | None = PrivateAttr(None)
    _output_shape: Shape = PrivateAttr(())

    def resolve(self, subject: CheckContext) -> Self:
        if subject.bound_op is None and not subject.calibrated:
            raise InputError(
                "auto derives its tolerance from an op and its inputs; give those, or another rule"
            )
        return self

    def bind(self, solved: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        budget = solved.bound_op.budget(solved.inputs, solved.reference, solved.dtype)
        split = set(budget.parts) != {"arithmetic"}

        def totals(cut: Slicer) -> dict[str, Array]:
            piece = budget.mapped(cut)
            return {"noise": usable(piece.noise)} | (
                {"systematic_error": usable(piece.systematic_error)} if split else {}
            )

        aux_tensors = map_pieces(np.broadcast_shapes(*map(np.shape, budget.parts.values())), totals)
        aux_tensors["reserve"] = np.asarray(budget.parts.get("reserve", 0.0))
        if split:
            aux_tensors |= {f"noise.{name}": np.asarray(size) for name, size in budget.terms.items()}
        if budget.repetition:
            aux_tensors["repetition"] = np.asarray(budget.repetition)
        op, arithmetic, bound = (
            solved.bound_op.op,
            solved.bound_op.arithmetic(solved.dtype),
            self.model_copy(),
        )
        if (out_of_range := op.out_of_range(solved.inputs, solved.reference, arithmetic)) is not None:
            aux_tensors["out_of_range"] = out_of_range
        if "intermediate" in budget.parts:
            bound._emulations = partial(op.emulations, solved.inputs, arithmetic)
            bound._output_shape = solved.reference.shape
        return bound, aux_tensors

    def judge(self, block: Block) -> tuple[Array, Array]:
        error, half_step = _error_and_half_step(block)
        allowance = half_step + 2 * block.aux_tensors["noise"]
        finite = np.isfinite(block.wide_actual) & np.isfinite(block.wide_rounded)
        return np.where(finite, error / allowance, np.inf), block.same | (error < allowance)

    def first_rejected(self, sample: Block) -> float:
        return first_beyond(sample, _allowance(sample))

    def compiled_form(self) -> CompiledForm:
        return ("auto",)

    def conclude(self, evidence: Evidence) -> Verdict:
        failures, worst = evidence.elements
        if failures and self._only_out_of_range(evidence.compared):
            return self.verdict(None, None, None, 0, unchecked=_OUT_OF_RANGE)
        # A few wrong elements would carry the mean with them, and mislead.
        bias = None if failures else self._least_bias(evidence.compared)
        tests = [Outcome("element", worst, self.limit, not failures), Outcome("bias", None, None, None)]
        if bias:
            tests[1] = Outcome("bias", bias.value, bias.limit, bias.value <= bias.limit)
        at_worst, certain = self._worst_element(evidence)
        certainty = ("certain" if failures and certain else "likely") if first_failure(tests) else None
        return self.verdict_of(tests, failures, certainty=certainty, **at_worst)

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float:
        bias = _bias(evidence.compared.spread_sample(ELEMENTS))
        return bias.sensitivity if bias else math.inf

    def _least_bias(self, compared: ComparedTensors) -> Bias | None:
        """Against the reference, or else against the first correct kernel that leans the same way."""
        numbers = compared.sample_numbers(ELEMENTS)
        block = compared.at(numbers)
        bias = _bias(block)
        if bias is None or bias.value <= bias.limit or self._emulations is None:
            return bias
        if compared.index is None and compared.actual.shape != self._output_shape:
            return bias
        where = compared.coordinates(numbers)
        for values, slack in self._emulations(lambda x: np.broadcast_to(x, self._output_shape)[where]):
            emulated = make_block(
                block.actual,
                values,
                {**block.aux_tensors, "systematic_error": block.aux_tensors["systematic_error"] + slack},
            )
            against = predicts(emulated) and measure_bias(emulated, _allowance(block))
            if against and against.value <= against.limit:
                return against
        return bias

    def _only_out_of_range(self, compared: ComparedTensors) -> bool:
        if "out_of_range" not in compared.aux_tensors:
            return False
        return all(
            (self.judge(block)[1] | block.aux_tensors["out_of_range"]).all() for block in compared.blocks()
        )

    def _worst_element(self, evidence: Evidence) -> tuple[Json, bool]:
        """Its details, and whether its error is beyond the worst case."""
        numbers = evidence.worst_block
        if not numbers:
            return {"terms": {}, "worst_index": None}, False
        values, accepted = self.judge(evidence.compared.at(np.arange(numbers.start, numbers.stop)))
        passing = np.where(np.isfinite(values), np.minimum(values, 1), 0.0)
        number = numbers[int(np.where(accepted, passing, np.fmin(np.maximum(values, 1), np.inf)).argmax())]
        element = evidence.compared.at(np.array([number]))
        terms = _terms(element)
        # A noise that was measured, and not derived, gives no worst case.
        reserve = element.aux_tensors["reserve"].item() if "reserve" in element.aux_tensors else math.inf
        beyond = _error_and_half_step(element)[0].item() >= sum(terms.values()) + 2 * reserve
        certain = beyond or not (element.finite.item() or element.same.item())
        return {"terms": terms, "worst_index": evidence.compared.position(number)}, certain


def _bias(block: Block) -> Bias | None:
    return measure_bias(block, _allowance(block))


def _allowance(block: Block) -> Array:
    return np.asarray(_error_and_half_step(block)[1] + 2 * block.aux_tensors["noise"])


def _terms(element: Block) -> dict[str, float]:
    """The parts of one element's allowance."""
    noise = element.aux_tensors["noise"].item()
    sources = [name for name in SYSTEMATIC_SHARES if f"noise.{name}" in element.aux_tensors]
    parts = {name: element.aux_tensors[f"noise.{name}"].item() for name in sources} or {"arithmetic": noise}
    half_step = float(np.ravel(_error_and_half_step(element)[1])[0])
    return {
        "output_rounding": half_step,
        **{name: 2 * size for name, size in parts.items() if noise and size},
    }


def _error_and_half_step(block: Block) -> tuple[Array, Array | float]:
    if isinstance(block, IntegerBlock):
        return block.error, 0.5
    if isinstance(block, ComplexBlock):
        real, imaginary = (_error_and_half_step(part)[1] for part in block.parts)
        return block.error, np.hypot(real, imaginary)
    output, actual, reference = format_of(block.actual.dtype), block.wide_actual, block.wide_expected
    if output.saturates:
        clipped = np.clip(reference, -output.largest, output.largest)
        reference = np.where(np.isinf(block.wide_rounded), reference, clipped)
    else:
        beyond = output.largest + float(spacing(np.array(output.largest), output))
        actual = np.clip(actual, -beyond, beyond)
    return np.abs(actual - reference), spacing(np.fmin(np.abs(reference), output.largest), output) / 2
