"""The rule `auto`, whose tolerance comes from the op's error model (docs/explanation/tolerance.md).

It has two tests. The element test bounds each error. The bias test catches errors that are each allowed but
lean one way: it fails if their mean is over six standard errors beyond the systematic error of a correct
kernel. For a function, the tests in `error_model.spread` take the bias test's place. `lookalikes` adds
one under some declarations.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.error_model.budget import (
    SYSTEMATIC_SHARES,
    Budget,
    Emulation,
    repetition_probability,
    significand_bins,
)
from ulpwatch.error_model.hardware import MATRIX_UNITS, Hardware
from ulpwatch.error_model.spread import Spread, error_statistics
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.ops.base import BoundOp, sanitise_noise
from ulpwatch.report.model import Verdict
from ulpwatch.rules.base import (
    CheckContext,
    CompiledForm,
    ElementRule,
    EvaluatedOp,
    Evidence,
    Outcome,
    first_failure,
    smallest_error_beyond,
)
from ulpwatch.rules.lookalikes import Lookalike, lookalike_of
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.blocks import Block, ComplexBlock, IntegerBlock, make_block
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import Array, Index, Shape, format_of, widen
from ulpwatch.tensors.parallel import Slicer, map_pieces
from ulpwatch.tensors.rounding import round_to, spacing

Emulations = Callable[[Slicer], Iterator[Emulation]]

# The bias test samples this many elements. Its limit stops falling long before that.
BIAS_SAMPLE = 2**15
# With fewer independent errors, their mean is too far from normally distributed to test.
_FEWEST_INDEPENDENT = 16
_STANDARD_ERRORS = 6
# The usual deviation of a correct kernel's errors, in allowances.
_USUAL_DEVIATION = 1 / 4
# Rounding to nearest leans a little itself, since values are not spread evenly over a step.
_LEAST_LIMIT = 2.0**-8
# The share of a kernel's outputs that may differ from those of its emulation.
_MISPREDICTED = 1 / 16
# Where the systematic error is below this share of a step, the direction of rounding can be seen.
_SHARP_SHARE = 1 / 8

_OUT_OF_RANGE = (
    "Some outputs differ where a partial result leaves the accumulator's range in a usual order of the "
    "operations. A correct kernel may give those too. Use inputs nearer to 1."
)


class _Bias(NamedTuple):
    """The bias test's mean error and its limit, both in allowances.

    `sensitivity` is the uniform relative error that would take the value to the limit.
    """

    value: float
    limit: float
    sensitivity: float


class Auto(ElementRule):
    """Accepts the rounded reference, or an error below half a step of the output plus twice the op's noise.

    The inequality is strict, since the value below a power of two is only half a step away. Infinity counts
    as the step after the largest value. If every element passes, the bias test follows.

    Of the auxiliary tensors only `noise` is required. The others hold the parts of the op's `Budget`.
    """

    name = "auto"
    judges_whole: ClassVar[bool] = True
    # Each emulation costs as much as the reference, so they are computed only to explain a bias.
    _emulations: Emulations | None = PrivateAttr(None)
    _output_shape: Shape = PrivateAttr(())
    _spread: Spread | None = PrivateAttr(None)
    _hardware: Hardware | None = PrivateAttr(None)
    _lookalike: Lookalike | None = PrivateAttr(None)

    def resolve(self, context: CheckContext) -> Self:
        if context.bound_op is None and not context.traced:
            raise InputError(
                "auto derives its tolerance from an op and its inputs; give those, or another rule"
            )
        return self

    def bind(self, evaluated: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        bound_op, inputs, reference = evaluated.bound_op, evaluated.inputs, evaluated.reference
        budget, arithmetic = (
            bound_op.budget(inputs, reference, evaluated.dtype),
            bound_op.arithmetic(evaluated.dtype),
        )
        emulations = (
            partial(bound_op.op.emulations, inputs, arithmetic) if "intermediate" in budget.parts else None
        )
        rule = self.with_op(bound_op, emulations, lookalike_of(evaluated, arithmetic))
        return rule, aux_tensors_of(budget, bound_op.op.out_of_range(inputs, reference, arithmetic))

    def with_op(self, bound_op: BoundOp, emulations: Emulations | None, lookalike: Lookalike | None) -> Self:
        rule = self.model_copy()
        rule._hardware, rule._output_shape = bound_op.precision.hardware, bound_op.output_shape
        rule._emulations, rule._lookalike = emulations, lookalike
        return rule

    def with_spread(self, spread: Spread | None, hardware: Hardware | None) -> Self:
        """A copy whose tests of many errors together have these sampled limits."""
        rule = self.model_copy()
        rule._spread, rule._hardware = spread, hardware
        return rule

    def judge(self, block: Block) -> tuple[Array, Array]:
        error, half_step = _error_and_half_step(block)
        allowance = half_step + 2 * block.aux_tensors["noise"]
        finite = np.isfinite(block.wide_actual) & np.isfinite(block.wide_rounded)
        return np.where(finite, error / allowance, np.inf), block.same | (error < allowance)

    def first_rejected(self, sample: Block) -> float:
        return smallest_error_beyond(sample, _allowance(sample))

    def compiled_form(self) -> CompiledForm:
        return ("auto",)

    def conclude(self, evidence: Evidence) -> Verdict:
        failures, worst = evidence.elements
        if failures and self._only_out_of_range(evidence.compared):
            return self.verdict(None, None, None, 0, unchecked=_OUT_OF_RANGE)
        tests = [Outcome("element", worst, self.limit, not failures), Outcome("bias", None, None, None)]
        # A few wrong elements would dominate any mean, so the other tests run only if there are none.
        if not failures and (spread := self._spread_of(evidence.compared)):
            tests[1:] = _spread_tests(evidence.compared, spread)
        elif not failures and (bias := self._least_bias(evidence)):
            tests[1] = Outcome("bias", bias.value, bias.limit, bias.value <= bias.limit)
        lookalike = None if first_failure(tests) else self._lookalike
        if lookalike and (sample := self._bound_sample(evidence.compared, lookalike.elements)):
            tests.append(lookalike.run(*sample))
        at_worst, certain = self._worst_element(evidence)
        certainty = ("certain" if failures and certain else "likely") if first_failure(tests) else None
        at_worst |= {"hardware": self._hardware} if self._hardware in MATRIX_UNITS else {}
        return self.verdict_of_tests(tests, failures, certainty=certainty, **at_worst)

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float:
        if spread := self._spread_of(evidence.compared):
            return spread.smallest_caught_factor(widen(evidence.compared.expected))
        bias = _sampled_bias(evidence)
        return bias.sensitivity if bias else math.inf

    def _spread_of(self, compared: ComparedTensors) -> Spread | None:
        """None if only some elements are judged, since the limits hold for all of them together."""
        is_whole = (
            compared.index is None and self._spread and self._spread.deviation.shape == compared.actual.shape
        )
        return self._spread if is_whole else None

    def _least_bias(self, evidence: Evidence) -> _Bias | None:
        """The bias against the reference. If that fails, against the first emulation that explains it."""
        bias = _sampled_bias(evidence)
        if bias is None or bias.value <= bias.limit or self._emulations is None:
            return bias
        if (sample := self._bound_sample(evidence.compared, BIAS_SAMPLE)) is None:
            return bias
        block, where = sample
        for values, slack in self._emulations(
            lambda x: np.asarray(np.broadcast_to(x, self._output_shape)[where])
        ):
            emulated = make_block(
                block.actual,
                values,
                {**block.aux_tensors, "systematic_error": block.aux_tensors["systematic_error"] + slack},
            )
            against = _matches_emulation(emulated) and _measure_bias(emulated, _allowance(block))
            if against and against.value <= against.limit:
                return against
        return bias

    def _bound_sample(self, compared: ComparedTensors, count: int) -> tuple[Block, Index] | None:
        """Up to `count` of the judged elements, and their places in the output that `bind` saw."""
        shape = self._output_shape
        if compared.index is not None and shape[1:] == (1, 1):
            # A sampled product is bound to the first batch of its elements, each a product of its own.
            first = np.arange(min(shape[0], compared.actual.size, count))
            return compared.at(first), np.unravel_index(first, shape)
        if not shape or (compared.index is None and compared.actual.shape != shape):
            return None
        numbers = compared.sample_numbers(count)
        return compared.at(numbers), compared.coordinates(numbers)

    def _only_out_of_range(self, compared: ComparedTensors) -> bool:
        """Whether every rejected element is one that a correct kernel may lose to overflow or underflow."""
        if "out_of_range" not in compared.aux_tensors:
            return False
        return all(
            (self.judge(block)[1] | block.aux_tensors["out_of_range"]).all() for block in compared.blocks()
        )

    def worst_number(self, evidence: Evidence) -> int:
        if len(numbers := evidence.worst_block) == 1:
            return numbers[0]
        block = evidence.compared.at(np.arange(numbers.start, numbers.stop))
        values, accepted = self.judge(block)
        passing = np.where(np.isfinite(values), np.minimum(values, 1), 0.0)
        return numbers[int(np.where(accepted, passing, np.fmin(np.maximum(values, 1), np.inf)).argmax())]

    def _worst_element(self, evidence: Evidence) -> tuple[Json, bool]:
        """The worst element's details for the verdict, and whether its error is beyond the worst case."""
        if not evidence.worst_block:
            return {"terms": {}, "worst_index": None}, False
        number = self.worst_number(evidence)
        element = evidence.compared.at(np.array([number]))
        terms = _allowance_terms(element)
        # A noise that was sampled gives no worst case.
        reserve = element.aux_tensors["reserve"].item() if "reserve" in element.aux_tensors else math.inf
        beyond = _error_and_half_step(element)[0].item() >= sum(terms.values()) + 2 * reserve
        certain = beyond or not (element.finite.item() or element.same.item())
        return {"terms": terms, "worst_index": evidence.compared.position(number)}, certain


def aux_tensors_of(budget: Budget, out_of_range: Array | None) -> dict[str, Array]:
    """What `Auto` reads at each element. The tensors broadcast to the output."""
    split = set(budget.parts) != {"arithmetic"}

    def totals(cut: Slicer) -> dict[str, Array]:
        piece = budget.mapped(cut)
        return {"noise": sanitise_noise(piece.noise)} | (
            {"systematic_error": sanitise_noise(piece.systematic_error)} if split else {}
        )

    tensors = map_pieces(np.broadcast_shapes(*map(np.shape, budget.parts.values())), totals)
    tensors["reserve"] = asarray(budget.parts.get("reserve", 0.0))
    if split:
        tensors |= {f"noise.{name}": asarray(size) for name, size in budget.terms.items()}
    if budget.repetition:
        tensors["repetition"] = asarray(budget.repetition)
    return tensors if out_of_range is None else tensors | {"out_of_range": out_of_range}


def _spread_tests(compared: ComparedTensors, spread: Spread) -> Iterator[Outcome]:
    """Each test's figures are those of the row, column or direction that comes nearest to its limit."""
    expected = widen(compared.expected)
    for name, values in error_statistics(
        widen(compared.actual) - expected, expected, spread.deviation
    ).items():
        limits = spread.limits[name]
        worst = int(np.argmax(np.where(limits > 0, values / limits, 0.0)))
        yield Outcome(name, float(values[worst]), float(limits[worst]), bool(values[worst] <= limits[worst]))


def _allowance(block: Block) -> Array:
    return asarray(_error_and_half_step(block)[1] + 2 * block.aux_tensors["noise"])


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


def _allowance_terms(element: Block) -> dict[str, float]:
    """The parts of one element's allowance."""
    noise = element.aux_tensors["noise"].item()
    sources = [name for name in SYSTEMATIC_SHARES if f"noise.{name}" in element.aux_tensors]
    parts = {name: element.aux_tensors[f"noise.{name}"].item() for name in sources} or {"arithmetic": noise}
    half_step = float(np.ravel(_error_and_half_step(element)[1])[0])
    return {
        "output_rounding": half_step,
        **{name: 2 * size for name, size in parts.items() if noise and size},
    }


def _sampled_bias(evidence: Evidence) -> _Bias | None:
    """Measured once, for the verdict and the sensitivity."""
    if "bias" not in evidence.memo:
        block = evidence.compared.spread_sample(BIAS_SAMPLE)
        evidence.memo["bias"] = _measure_bias(block, _allowance(block))
    bias: _Bias | None = evidence.memo["bias"]
    return bias


def _measure_bias(block: Block, allowance: Array) -> _Bias | None:
    """The mean error beyond the systematic error allowed, or None if too few errors are independent."""
    systematic = block.aux_tensors.get("systematic_error", block.aux_tensors["noise"])
    repetition = (
        float(block.aux_tensors["repetition"][0])
        if "repetition" in block.aux_tensors and systematic.size
        else 0.0
    )
    if isinstance(block, IntegerBlock):
        return None
    if isinstance(block, ComplexBlock):
        block, allowance, systematic = (
            _as_real(block),
            np.tile(allowance, 2),
            np.tile(systematic, 2),
        )
    form, reference = format_of(block.actual.dtype), block.wide_expected
    # A reference that is zero, or may be rounded to the end of the range, cannot show a bias.
    usable = (
        block.finite & (reference != 0) & (np.abs(reference) + systematic < form.largest) & (allowance > 0)
    )
    # Elements that are allowed a large systematic error would drown out the others, so those with a small one
    # are also tested alone.
    sharp = usable & (systematic < _SHARP_SHARE * spacing(reference, form))
    subsets = [usable] if np.array_equal(sharp, usable) else [usable, sharp]
    found = [
        _bias_of_subset(block.subset(x), allowance[x], systematic[x], repetition) for x in subsets if x.any()
    ]
    biases = [bias for bias in found if bias]
    if not biases:
        return None
    worst = max(biases, key=lambda bias: bias.value / bias.limit)
    return worst._replace(sensitivity=min(bias.sensitivity for bias in biases))


def _matches_emulation(block: Block) -> bool:
    """Whether nearly every output is the rounded emulation, give or take the systematic error."""
    above, below = _directed_errors(block, np.ones(()), block.aux_tensors["systematic_error"])[:2]
    return bool(np.mean((above > 0) | (below > 0)) <= _MISPREDICTED)


def _bias_of_subset(block: Block, allowance: Array, systematic: Array, repetition: float) -> _Bias | None:
    """Tests the mean error in each of four directions, and gives the one nearest to failing."""
    form = format_of(block.actual.dtype)
    bins = significand_bins(block.wide_expected)
    binned = repetition_probability(np.bincount(bins))
    repetition = max(repetition, binned)
    if repetition * _FEWEST_INDEPENDENT > 1:
        return None
    directions, widening = _directed_errors(block, allowance, systematic), math.sqrt(repetition / binned)
    ceiling = _STANDARD_ERRORS * max(_USUAL_DEVIATION, float(directions[0].std())) * math.sqrt(repetition)
    tests = [
        (float(directed.mean()), _bias_limit(directed, bins, widening, ceiling)) for directed in directions
    ]
    value, limit = max(tests, key=lambda test: test[0] / test[1])
    least = _smallest_caught_mean(
        spacing(block.wide_expected, form) / allowance, repetition, widening, ceiling
    )
    caught = (least + np.mean(systematic / allowance)) / np.mean(np.abs(block.wide_expected) / allowance)
    return _Bias(max(value, 0.0), limit, float(caught))


def _directed_errors(block: Block, allowance: Array, systematic: Array) -> list[Array]:
    """Each error beyond the systematic error, in allowances: up, down, away from zero and towards it."""
    reference, actual = block.wide_expected, block.wide_actual
    # Rounding keeps order, so measuring from these ends makes ties harmless.
    low, high = (
        widen(round_to(reference + shift, block.actual.dtype)) for shift in (-systematic, systematic)
    )
    above, below = (actual - high) / allowance, (low - actual) / allowance
    return [above, below, np.where(reference > 0, above, below), np.where(reference > 0, below, above)]


def _bias_limit(directed: Array, bins: Array, widening: float, ceiling: float) -> float:
    """Six standard errors of the mean, taken over bins, since similar references err together."""
    error = math.sqrt(np.square(np.bincount(bins, directed)).sum()) / directed.size
    return max(_LEAST_LIMIT, min(_STANDARD_ERRORS * error * widening, ceiling))


def _smallest_caught_mean(steps: Array, repetition: float, widening: float, ceiling: float) -> float:
    """The smallest mean error that reaches its own limit, if it comes from elements one step off."""
    room = 1 / _STANDARD_ERRORS**2 - repetition
    least = widening**2 * float(steps.mean()) / (steps.size * room) if room > 0 else ceiling
    return max(_LEAST_LIMIT, min(least, ceiling))


def _as_real(block: ComplexBlock) -> Block:
    real, imaginary = block.parts
    return make_block(
        np.concatenate([real.actual, imaginary.actual]),
        np.concatenate([real.expected, imaginary.expected]),
        {},
    )
