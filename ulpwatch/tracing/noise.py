"""A run in which every step errs as a correct kernel's may. docs/explanation/functions.md gives the method.

All noise is a pseudo-random function of the value that it is added to. Equal values therefore err equally,
as they do on hardware, and constant or repeated inputs are not mistaken for independent evidence.
"""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ulpwatch.error_model.budget import Budget, ErrorSize
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.error_model.primitives import function_noise
from ulpwatch.error_model.products import product_budget, winograd_budget
from ulpwatch.error_model.spread import DEVIATIONS
from ulpwatch.error_model.sums import accumulation_budget, sum_budget
from ulpwatch.tensors.arrays import asarray, is_array, piece_size
from ulpwatch.tensors.dtypes import FORMATS, Array, DType, FloatFormat, is_complex, is_integer
from ulpwatch.tensors.parallel import SPLIT_FROM_ELEMENTS, Slicer, map_pieces
from ulpwatch.tracing.changes import MOST_FRACTION_BITS, Noise, Rounding, changed, finite, fits, nearest
from ulpwatch.tracing.products import Products
from ulpwatch.tracing.steps import Kind, Run, Site, Step, SumOrigin, Value, Visit

CHOICES = (Kind.THRESHOLD, Kind.KINK, Kind.ORDER)
SUMS = (Kind.SUM, Kind.MATMUL, Kind.LINEAR, Kind.SCAN, Kind.SCATTER)
# The allowance is twice the noise, and also DEVIATIONS standard deviations.
_DEVIATION_PER_NOISE = 2 / DEVIATIONS
# The standard deviation of one rounding, in units of its bound, averaged over a binade.
_ROUNDING_DEVIATION = 0.43
# A choice sees its operands' noise magnified so, in order that few samples find even the unlikely ties.
_TIE_MAGNIFICATION = 5
# One sample in this many rounds exactly as the reference itself would.
_LITERAL_EVERY = 4
# The range of a format that does not underflow. Its smallest step is still a normal float64.
_LEAST_EXPONENT = -960


@dataclass
class Baseline:
    """What the noisy runs of one function share."""

    # The arguments that each choice had in the exact run.
    choices: dict[Visit, list[Any]]
    # Whether some of the function could not be followed, which makes the whole of it one opaque step.
    opaque: bool
    # The length of the sums that such a function is assumed to have.
    longest_axis: int
    products: Products
    # Each sum's independent and shared standard deviations, which are too costly to derive for every sample.
    sums: dict[Visit, tuple[Array, Array]] = field(default_factory=dict)
    # How far noise alone has moved each argument of each choice.
    reach: dict[tuple[Visit, int], Array] = field(default_factory=dict)
    # Whether noise alone has made a finite argument of some choice infinite or NaN.
    lost_an_argument: bool = False


class NoisyRun(Run):
    """One sample of a correct kernel.

    Each choice goes as in the exact run, and `met_a_tie` says whether noise could have changed one. With
    `follows_ties`, the choices do change. Without `underflows`, the steps' formats have no lower end.
    """

    def __init__(
        self,
        baseline: Baseline,
        arithmetic: Arithmetic,
        sample: int,
        follows_ties: bool,
        underflows: bool = True,
    ) -> None:
        super().__init__()
        self._baseline, self._arithmetic, self._follows_ties = baseline, arithmetic, follows_ties
        # The arithmetic within a sum or a function.
        self._inner = (
            arithmetic if underflows else replace(arithmetic, accumulator=_unbounded(arithmetic.accumulator))
        )
        self._underflows = underflows
        self._random = random.Random(sample)
        self._is_literal = sample % _LITERAL_EVERY == 0
        self._flushes = arithmetic.flush_to_zero and sample % 2 == 0
        self._visits: Counter[Site] = Counter()
        self._from_sum: SumOrigin | None = None
        self.met_a_tie = False

    def enter(self, value: Value) -> Value:
        if value.nominal is None:
            return value
        if self._flushes:
            is_tiny = np.abs(value.data) < FORMATS[value.nominal].smallest_normal
            value.data = _alike(value.data, np.where(is_tiny, 0, value.data))
        if value.inexact:
            unit = _ROUNDING_DEVIATION * FORMATS[value.nominal].unit_roundoff
            noise = Noise(self._random.getrandbits(64))
            noisy = changed(noise, value.data, deviations=lambda x: (unit * np.abs(x),))
            value.data = _alike(value.data, noisy)
        if self._baseline.opaque:
            value.data = _alike(value.data, self._opaque_operand(value, self._baseline.longest_axis))
        return value

    def leave(self, value: Value, dtype: DType) -> Array:
        """An output as a kernel would store it in `dtype`, which must be real."""
        data: Array = value.data
        if is_integer(data.dtype):
            return data
        if self._baseline.opaque:
            data = self._opaque_result(data, self._baseline.longest_axis)
        elif not value.raw and not fits(data, self._arithmetic.accumulator):
            # A kernel may fold constants together, and the result is rounded once for all elements.
            data = data * (1 + self._shared() * self._u / 4)
        form = FORMATS.get(dtype)
        is_rounded = value.nominal is not None and not self._baseline.opaque and _covers(form, value.nominal)
        return data if form is None or form.bits <= 8 or is_rounded else self._rounded(data, form)

    def evaluate(self, step: Step) -> list[Value]:
        self._from_sum = None
        values = super().evaluate(step)
        if self._from_sum is not None:
            values[0].from_sum = self._from_sum
        if len(values) == 1:
            values[0].terms = _product_terms(step)
        return values

    def results(self, step: Step) -> list[Array]:
        visit = step.site, self._visits[step.site]
        self._visits[step.site] += 1
        form, arguments = self._format_of(step), self._arguments(step)
        if step.kind in CHOICES:
            return self._chosen(step, arguments, visit)
        results = (
            self._product(step, arguments, visit) if step.kind is Kind.MATMUL else step.compute(arguments)
        )
        if step.kind is Kind.MOVE or not any(x.size and not is_integer(x.dtype) for x in results):
            self._carry_from_sum(step, results)
            return results
        if step.kind is Kind.OPAQUE:
            length = _longest_axis(step)
            results = [x if is_integer(x.dtype) else self._opaque_result(x, length) for x in results]
        elif step.kind in SUMS:
            results = [
                self._summed(step, arguments, x, (visit[0], visit[1] * 8 + n)) for n, x in enumerate(results)
            ]
        elif step.kind is Kind.FUNCTION:
            results = [self._function(step, arguments, x) for x in results]
        elif step.kind is Kind.CAST:
            self._carry_from_sum(step, results)
            source = step.operands[0].nominal if step.operands else None
            return results if source and _covers(form, source) else [self._rounded(results[0], form)]
        else:
            self._carry_through_product(step, results[0])
            if step.name != "div" and fits(results[0], form):
                return results
            results = [self._arithmetic_result(step, arguments, results[0])]
        return [x if is_integer(x.dtype) else self._rounded(x, form, overwrite=True) for x in results]

    @property
    def _u(self) -> float:
        return max(self._arithmetic.u, 2.0 ** -(MOST_FRACTION_BITS + 1))

    def _format_of(self, step: Step) -> FloatFormat:
        """The narrowest format in which a kernel may hold the step's result."""
        forms = [FORMATS[step.nominal], self._arithmetic.accumulator, self._arithmetic.stored]
        if step.on_cpu and self._arithmetic.on_cpu:
            forms.append(FORMATS[step.on_cpu.dtype])
        # Arithmetic is never done in float8. A cast to it is a THRESHOLD.
        return min((x for x in forms if x and x.bits > 8), key=lambda form: form.fraction_bits)

    def _arguments(self, step: Step) -> list[Any]:
        """The operands as the kernel's step may get them."""
        arguments, stored = step.arguments, self._arithmetic.stored
        narrow = stored if stored and stored.bits == 8 else self._arithmetic.intermediate
        for number, operand in enumerate(step.operands):
            if isinstance(operand.data, float) and self._is_literal:
                form = min(FORMATS[step.nominal], self._arithmetic.accumulator, key=lambda x: x.fraction_bits)
                arguments[number] = float(nearest(np.array(operand.data), form))
            elif operand.nominal is None or not operand.is_float:
                continue
            elif step.kind is Kind.OPAQUE:
                arguments[number] = self._opaque_operand(operand, _longest_axis(step))
            elif _multiplies(step) and narrow and not (operand.raw or _covers(narrow, operand.nominal)):
                # Matrix units take narrow operands, so a kernel with narrow inputs rounds what it computed.
                arguments[number] = self._rounded(operand.data, narrow)
            elif step.name == "sub" and number == 1 and "batch_norm" in step.part_of:
                # The mean may be folded into the bias, whose rounding a whole channel shares.
                arguments[number] = self._scattered(operand.data, self._u * np.abs(operand.data))
        return arguments

    def _product(self, step: Step, arguments: list[Any], visit: Visit) -> list[Array]:
        # A tie's outcome needs all its digits, and so does the noise of a sum in float64.
        roughly = not self._follows_ties and self._arithmetic.accumulator.bits <= 32
        known = self._baseline.products.recall(visit, step, arguments, roughly)
        return step.compute(arguments) if known is None else [known]

    def _arithmetic_result(self, step: Step, arguments: list[Any], result: Array) -> Array:
        if step.name not in ("add", "sub"):
            # The parts of a complex product are sums, which may cancel.
            return self._scattered(result, self._u * np.abs(result)) if is_complex(result.dtype) else result
        # Further deviations, each as a factor and a tensor.
        terms: list[tuple[ErrorSize, Array]] = []
        unit = _ROUNDING_DEVIATION * self._u
        for operand in step.operands if not any(x.is_constant for x in step.operands) else ():
            if (origin := operand.from_sum) and origin.deviation is not None:
                # A kernel may compute a sum again for each use, so that the sum's error does not cancel.
                terms.append((np.abs(origin.weights), origin.deviation.reshape(operand.data.shape)))
        for product, bias in (step.operands[:2], step.operands[1::-1]):
            if product.terms and bias.raw and bias.data.size < product.data.size:
                # Its accumulator may start at the bias, so that every term is rounded at the bias's size.
                terms.append((unit * math.sqrt(product.terms), np.abs(bias.data)))

        def deviations(_: Array, a: Array, b: Array, *sizes: Array) -> tuple[Array]:
            # It may add in another order, so even a result that cancels errs as much as its terms.
            others = (factor * size for (factor, _), size in zip(terms, sizes, strict=True))
            return (sum(others, unit * (np.abs(a) + np.abs(b))),)

        noise, operands = Noise(self._random.getrandbits(64)), (*arguments[:2], *(x for _, x in terms))
        return changed(noise, result, *operands, deviations=deviations, overwrite=True)

    def _function(self, step: Step, arguments: list[Any], result: Array) -> Array:
        if is_integer(result.dtype):
            return result
        # Both deviations are multiples of the function's noise.
        draw = self._budget_draw(*map(float, _deviations(Budget(arithmetic=1.0))))

        def deviations(y: Array, x: Array) -> tuple[Array, Array]:
            noise = function_noise(step.name, x, y, self._inner, fused=True) + self._u * np.abs(y)
            if step.name in ("exp", "sigmoid"):
                # Fused kernels fold a factor into the argument, and vectorised ones flush a subnormal result.
                slope = np.abs(y if step.name == "exp" else y * (1 - y))
                lost = np.minimum(np.abs(y), self._inner.accumulator.smallest_normal)
                noise = noise + self._u * np.abs(x) * slope + 2 * lost
            return noise, noise

        argument = asarray(arguments[0]) if arguments else result
        if argument.shape != result.shape:
            return draw(result, *deviations(result, argument))
        return changed(draw, result, argument, deviations=deviations, overwrite=True)

    def _summed(self, step: Step, arguments: list[Any], result: Array, visit: Visit) -> Array:
        known = self._baseline.sums.get(visit)
        if known is None or known[0].shape != result.shape:
            budget = _budget_of_sum(step, arguments, result, visit[1] % 8, self._inner)
            # Only a product has this part, for operands that it flushes or narrows.
            if not self._underflows:
                budget.parts.pop("flush", None)
            independent, shared = (np.broadcast_to(x, result.shape) for x in _deviations(budget))
            known = independent, shared
            self._baseline.sums.setdefault(visit, known)
        if result.flags.c_contiguous and self._from_sum is None:
            factors = (arguments[0], arguments[1]) if step.kind is Kind.MATMUL else None
            self._from_sum = SumOrigin(known[0].ravel(), factors)
        return self._with_budget(result, *known)

    def _carry_from_sum(self, step: Step, results: list[Array]) -> None:
        """Passes a sum's origin on through a step that only reshapes, converts or negates it."""
        if len(step.operands) == len(results) == 1 and step.name in ("cast", "clone", "copy", "neg"):
            self._from_sum = step.operands[0].from_sum if results[0].flags.c_contiguous else None

    def _carry_through_product(self, step: Step, result: Array) -> None:
        if step.name not in ("mul", "div") or not result.flags.c_contiguous:
            return
        for source, other in (step.operands, step.operands[::-1])[: 1 if step.name == "div" else 2]:
            if (origin := source.from_sum) and source.data.shape == result.shape:
                factor = other.data if step.name == "mul" else np.divide(1.0, other.data)
                if other.is_constant:
                    self._from_sum = origin._replace(weights=origin.weights * factor)
                elif origin.factors and self._arithmetic.intermediate:
                    weights = origin.weights * np.broadcast_to(factor, result.shape).ravel()
                    self._from_sum = SumOrigin(None, origin.factors, weights)
                return

    def _chosen(self, step: Step, arguments: list[Any], visit: Visit) -> list[Array]:
        """The results of a step that jumps or bends."""
        natural, exact = step.compute(arguments), self._baseline.choices.get(visit)
        # After a tie has changed the shapes, there is no exact run to compare with.
        if exact is None or list(map(np.shape, exact)) != list(map(np.shape, arguments)):
            return natural
        # Magnifying would pull a maximum apart from the element that it equals.
        factor = 1 if self._is_literal or step.name in ("eq", "ne") else _TIE_MAGNIFICATION
        magnified = [self._magnified((visit, n), exact[n], x, factor) for n, x in enumerate(arguments)]
        if step.kind is Kind.ORDER and step.name != "stable_sort" and not self._is_literal:
            magnified[0] = self._with_ties_broken(magnified[0])
        usual, tied = step.compute(exact), step.compute(magnified)
        if list(map(np.shape, usual)) != list(map(np.shape, tied)):
            self.met_a_tie = True
            return tied if self._follows_ties else usual
        for number, result in enumerate(natural):
            if step.kind is Kind.KINK and result.dtype.kind == "f":
                usual[number], tied[number] = result, _past_kink(result, usual[number], tied[number], factor)
            elif step.kind is Kind.KINK or (step.kind is Kind.ORDER and not is_integer(result.dtype)):
                usual[number] = tied[number] = result
            self.met_a_tie |= not np.array_equal(usual[number], tied[number], equal_nan=True)
        return tied if self._follows_ties else usual

    def _magnified(self, key: tuple[Visit, int], exact: Any, noisy: Any, factor: float) -> Any:
        """An argument of a choice with more of its noise, but no more of what an earlier tie did to it."""
        if not is_array(noisy) or noisy.dtype.kind != "f":
            return noisy
        so_far = self._baseline.reach.get(key, 0.0)
        if not (self._follows_ties or (usable := np.isfinite(noisy)).all()):
            self._baseline.lost_an_argument |= bool((np.isfinite(exact) & ~usable).any())

        def formula(cut: Slicer) -> dict[str, Array]:
            noise, reach = finite(cut(noisy) - cut(exact)), cut(so_far)
            if self._follows_ties:
                return {"magnified": cut(noisy) + (factor - 1) * np.clip(noise, -reach, reach)}
            return {"magnified": cut(noisy) + (factor - 1) * noise, "reach": np.maximum(reach, np.abs(noise))}

        found = map_pieces(noisy.shape, formula)
        self._baseline.reach[key] = found.get("reach", asarray(so_far))
        return found["magnified"]

    def _with_ties_broken(self, values: Array) -> Array:
        """Equal values in a random order. Long integers stay as they are, since float64 would merge some."""
        if is_integer(values.dtype) and np.abs(values.astype(np.float64)).max(initial=0) > 2**40:
            return values
        jitter = np.random.default_rng(self._random.getrandbits(32)).uniform(-1, 1, values.shape)
        return asarray(values * (1 + 2.0**-46 * jitter) + 1e-300 * jitter)

    def _opaque_operand(self, operand: Value, length: int) -> Array:
        """A stable algorithm gives the exact result for operands that are off by about this much."""
        assert operand.nominal is not None
        unit = max(self._u * math.sqrt(length), FORMATS[operand.nominal].unit_roundoff * _ROUNDING_DEVIATION)
        return self._scattered(operand.data, unit * np.abs(operand.data))

    def _opaque_result(self, result: Array, length: int) -> Array:
        size = finite(np.abs(result))
        noise = (self._arithmetic.function_error + self._u * math.sqrt(length)) * (size + _rms(size))
        return self._with_budget(result, *_deviations(Budget(arithmetic=noise)))

    def _with_budget(self, values: Array, independent: ErrorSize, shared: ErrorSize) -> Array:
        return changed(self._budget_draw(), values, independent, shared)

    def _budget_draw(self, independent: float = 1.0, shared: float = 1.0) -> Noise:
        """One sample of an error, for these multiples of the `_deviations` that it is given."""
        offset, factor, seed = self._shared(), self._shared(), self._random.getrandbits(64)
        return Noise(seed, math.sqrt(3) * independent, offset * shared, factor * shared)

    def _shared(self) -> float:
        """One draw for a whole tensor, with a standard deviation of 1."""
        return self._random.choice((-1.0, 1.0))

    def _scattered(self, values: Array, deviation: ErrorSize) -> Array:
        """The values plus uniform noise of this standard deviation."""
        return changed(Noise(self._random.getrandbits(64)), values, deviation)

    def _rounded(self, values: Array, form: FloatFormat, overwrite: bool = False) -> Array:
        """Rounds to a randomly scaled grid, since a kernel may round some multiple of the same values."""
        if fits(values, form):
            return values
        # The range of float8 is part of what a kernel declares.
        if not self._underflows and form.bits > 8:
            form = _unbounded(form)
        scale = 1.0 if self._is_literal else 2 ** self._random.uniform(-0.5, 0.5)
        rounded = changed(Rounding(form, scale), values, overwrite=overwrite)
        return np.where(np.abs(rounded) < form.smallest_normal, 0.0, rounded) if self._flushes else rounded


def _unbounded(form: FloatFormat) -> FloatFormat:
    return replace(form, min_exponent=min(form.min_exponent, _LEAST_EXPONENT))


def _past_kink(result: Array, usual: Array, tied: Array, factor: float) -> Array:
    """`tied` where magnified noise passes the kink. Elsewhere a result moves in proportion to the noise."""

    def formula(cut: Slicer) -> dict[str, Array]:
        linear = cut(result) + (factor - 1) * (cut(result) - cut(usual))
        return {"": np.where(np.abs(cut(tied) - linear) > 2.0**-40 * np.abs(linear), cut(tied), cut(result))}

    return map_pieces(result.shape, formula)[""]


def _budget_of_sum(
    step: Step, arguments: list[Any], result: Array, which: int, arithmetic: Arithmetic
) -> Budget:
    """`which` is the number of `result` among the step's results."""
    on_cpu = step.on_cpu if arithmetic.on_cpu else None
    if _multiplies(step):
        arithmetic = arithmetic.multiplying([_operand_format(x, arithmetic) for x in step.operands[:2]])
    if step.kind is Kind.SCATTER and step.nominal.itemsize == 2:
        arithmetic = replace(arithmetic, accumulator=FORMATS[step.nominal])
    elif on_cpu and on_cpu.parts == math.inf:
        arithmetic = replace(arithmetic, accumulator=FORMATS[on_cpu.dtype])
    if step.kind is Kind.MATMUL and not (on_cpu and on_cpu.parts > 1):
        a, b = (asarray(x, np.result_type(x, np.float64)) for x in arguments)
        return product_budget(a, b, arithmetic, unscaled=False)
    if step.kind is Kind.SUM:
        terms = asarray(arguments[0], result.dtype)
        terms = np.moveaxis(terms, step.axes, range(-len(step.axes), 0)).reshape(result.size, -1)
        if terms.shape[-1] < 2:
            return Budget(rounding=0.0)
        budget = (_rows_budget(terms, arithmetic) + _reordered_budget(step, arithmetic)).reshaped(
            result.shape
        )
        if on_cpu and on_cpu.parts == math.inf:
            # It rounds each term too, which costs half a step even among subnormal values.
            budget += Budget(rounding=math.sqrt(terms.shape[-1]) * arithmetic.accumulator.smallest_subnormal)
        return budget.times(1 / terms.shape[-1]) if step.name == "mean" else budget

    def applied(change: Callable[[Array], Array]) -> Array:
        pairs = zip(step.operands, arguments, strict=True)
        operands = [asarray(change(x), x.dtype) if operand.is_float else x for operand, x in pairs]
        return asarray(np.abs(step.compute(operands)[which]))

    count = np.maximum(applied(lambda x: asarray(x != 0)), step.terms)
    floats = [x for operand, x in zip(step.operands, arguments, strict=True) if operand.is_float]
    norm = np.sqrt(applied(lambda x: np.square(np.abs(x))))
    budget = accumulation_budget(count, norm, np.abs(result), floats, _multiplies(step), arithmetic)
    if _multiplies(step):
        budget += winograd_budget(np.maximum(norm, np.abs(result)).max(initial=0) / 2, count, arithmetic)
    if on_cpu and 1 < on_cpu.parts < math.inf:
        parts, narrow = (
            np.minimum(count, on_cpu.parts),
            replace(arithmetic, accumulator=FORMATS[on_cpu.dtype]),
        )
        budget += accumulation_budget(parts, norm / 2, np.abs(result), floats, False, narrow)
    # Each partial sum inherits the error of those before it.
    return budget + Budget(correlated_error=budget.parts["rounding"]) if step.kind is Kind.SCAN else budget


def _rows_budget(terms: Array, arithmetic: Arithmetic) -> Budget:
    """The budget of each row's sum. It takes several copies of the terms, so it is derived in strips."""
    height = max(piece_size(SPLIT_FROM_ELEMENTS) // terms.shape[1], 1)
    budget = Budget()
    for rows in (slice(top, top + height) for top in range(0, len(terms), height)):
        budget.set_region(rows, sum_budget(terms[rows], -1, arithmetic), terms[:, :1])
    return budget


def _operand_format(operand: Value, arithmetic: Arithmetic) -> FloatFormat | None:
    """The format in which a kernel multiplies this operand, before any declared narrowing."""
    if operand.held_in is None:
        return None
    form, stored = FORMATS[operand.held_in], arithmetic.stored
    if operand.raw or form.bits <= 8 or arithmetic.narrowing:
        return form
    narrow = stored if stored and stored.bits <= 16 else arithmetic.intermediate
    return narrow if narrow and narrow.bits < form.bits else form


def _reordered_budget(step: Step, arithmetic: Arithmetic) -> Budget:
    """The error of computing sum(p * (a @ b)) as sum(a * (p @ b.T)), with that product stored in 16 bits.

    The backward pass of fused attention gets each row's term so, from the stored output.
    """
    origin, shape = step.operands[0].from_sum, step.operands[0].data.shape
    if not (origin and origin.factors and np.ndim(origin.weights) and arithmetic.intermediate):
        return Budget()
    a, b = origin.factors
    if [axis % len(shape) for axis in step.axes] != [len(shape) - 1] or shape[-1] != b.shape[-1]:
        return Budget()
    weights = np.reshape(origin.weights, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], -1))
    size = np.linalg.norm(a * (weights @ b.mT), axis=-1).reshape(-1, 1)
    deviation = _ROUNDING_DEVIATION * arithmetic.intermediate.unit_roundoff * size
    return Budget(intermediate=deviation / _DEVIATION_PER_NOISE)


def _deviations(budget: Budget) -> tuple[Array, Array]:
    """The standard deviations of the error that differs between elements, and of what they share."""
    # Samples show by themselves how far a sum's random error is shared.
    shared = Budget(**{**budget.parts, "rounding": 0.0}).systematic_error
    return finite(budget.noise * _DEVIATION_PER_NOISE), finite(shared / DEVIATIONS)


def _product_terms(step: Step) -> int:
    """The `terms` of the step's result. A kernel can fold a channel's factor into its weights and bias."""
    tensors = sorted((x for x in step.operands if x.is_float), key=lambda x: -x.data.size)
    if step.kind is Kind.MATMUL:
        return int(step.arguments[0].shape[-1])
    if _multiplies(step):
        return min((math.prod(x.data.shape[1:]) for x in tensors), default=0)
    is_affine = step.kind in (Kind.ARITHMETIC, Kind.CAST) and all(
        x.data.size < tensors[0].data.size for x in tensors[1:]
    )
    return tensors[0].terms if tensors and is_affine else 0


def _multiplies(step: Step) -> bool:
    return step.kind is Kind.MATMUL or (step.kind is Kind.LINEAR and step.name == "product")


def _longest_axis(step: Step) -> int:
    return max((size for x in step.operands for size in np.shape(x.data)), default=1)


def _covers(form: FloatFormat | None, dtype: DType) -> bool:
    """Whether `form` represents every value of `dtype`."""
    own = FORMATS[dtype]
    return (
        form is not None and form.fraction_bits >= own.fraction_bits and form.min_exponent <= own.min_exponent
    )


def _alike(model: Array, values: Array) -> Array:
    """The values with the strides of `model`, on which a function's views may count."""
    if values.strides == model.strides:
        return values
    laid_out = np.empty_like(model)
    laid_out[...] = values
    return laid_out


def _rms(sizes: Array) -> float:
    """Without the few huge values that stand in for infinity, as in a mask."""
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
    usual = sizes[sizes <= 2.0**30 * typical]
    return typical * float(np.sqrt(np.square(usual / typical).mean())) if typical else 0.0
