"""Causes for a function: each of its steps is changed in turn, to see which change gives the kernel's output.

Add a mistake to `_changes`.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpwatch.diagnose.failure import Elements
from ulpwatch.diagnose.hypothesis import (
    FITTED_COST,
    Hypothesis,
    description_length,
    explains,
    least_squares_slope,
)
from ulpwatch.diagnose.wording import counted, format_number
from ulpwatch.error_model.precision import OPERAND_FORMATS, round_to_format, rounding_error
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, FloatFormat, Tensors, is_complex, is_integer
from ulpwatch.tracing.function import TracedFunction
from ulpwatch.tracing.steps import Kind, Run, Site, Step

# The search for one output stops after this many element-wise operations, which take some seconds.
_MOST_WORK = 4 * 10**9
_FEWEST_RUNS = 12
# Mutated outputs are kept for the search in the function's other outputs, up to this many bytes.
_MOST_KEPT_BYTES = 2**28
_TILES = (8, 16, 32, 64, 128, 256, 512, 1024)
_FITTING_STEPS = 6
# The `_misfit` of a correct kernel is about half of this.
_NOISE_MISFIT = 1 / 32
_NOUNS = {
    "add": "addition",
    "sub": "subtraction",
    "mul": "product",
    "div": "division",
    "matmul": "matrix product",
}
_LOOKALIKES: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "exp": ("exp2", np.exp2),
    "exp2": ("exp", np.exp),
    "log": ("log2", np.log2),
    "log2": ("log", np.log),
    "sin": ("cos", np.cos),
    "cos": ("sin", np.sin),
    "rsqrt": ("a reciprocal", np.reciprocal),
}
_NARROW = {name: FORMATS[DTYPES[name]] for name in ("bfloat16", "float16")}
_TF32, _FLOAT8 = OPERAND_FORMATS["tf32"], FORMATS[DTYPES["float8_e4m3fn"]]

Compute = Callable[[Step], list[Array]]


class _Change(NamedTuple):
    """A mistake in one step. `words` completes "the output matches the reference with"."""

    cause: str
    words: str
    compute: Compute
    cost: float = 2.0


class _Mutation(NamedTuple):
    """A change, and the sites that get it."""

    cause: str
    clause: str
    cost: float
    make_run: Callable[[], Run] = Run
    inputs: Tensors | None = None
    scope: str = ""


class _Constant(NamedTuple):
    """A number in the function, whose value in the kernel can be fitted."""

    value: float
    place: str
    # The number of the operand, at each site that uses it.
    uses: dict[Site, int]


class _MutatedRun(Run):
    def __init__(self, changes: dict[Site, Compute]) -> None:
        super().__init__()
        self._changes = changes

    def results(self, step: Step) -> list[Array]:
        change = self._changes.get(step.site)
        return super().results(step) if change is None else [np.array(x) for x in change(step)]


class _OtherGeluRun(Run):
    def gelu_form(self, form: str) -> str:
        return "tanh" if form == "none" else "none"


class _UnderflowingRun(Run):
    """Rounds the results that lie below their dtype's normal range, and no others."""

    def results(self, step: Step) -> list[Array]:
        form = FORMATS[step.nominal]
        return [
            np.where(np.abs(x) < form.smallest_normal, _rounded(form, x), x) if _may_underflow(step, x) else x
            for x in super().results(step)
        ]


class _Survey(Run):
    """Lists the mutations that apply to a function."""

    def __init__(self, formats: Collection[str]) -> None:
        super().__init__()
        self._formats, self._seen = formats, set[Site]()
        # By place and words. A place is one step, an expression, its gradient, or both of those.
        self.changes: dict[tuple[object, str], tuple[_Change, str, dict[Site, Compute]]] = {}
        self.constants: dict[object, _Constant] = {}
        self.gelus: dict[str, str] = {}
        self._gelu = ""
        # The step that loses most to underflow, in words, and its `_underflow_rank`.
        self.underflow, self._underflow_rank = "", 0
        # The constant that the last step added, if any.
        self._added = 0.0

    def gelu_form(self, form: str) -> str:
        self._gelu = form
        return form

    def results(self, step: Step) -> list[Array]:
        results, site = super().results(step), step.site
        eps, self._added = (
            self._added,
            next((x for x in step.arguments if type(x) is float), 0.0) * (step.name == "add"),
        )
        if self._gelu:
            self.gelus.setdefault(self._gelu, _place(step))
        if (rank := max((_underflow_rank(step, x) for x in results), default=0)) > self._underflow_rank:
            self._underflow_rank = rank
            words = f"the {_noun(step)} underflowing in {step.nominal.name}"
            self.underflow = words + _place(step, words)
        if site in self._seen or not results or not results[0].size or is_complex(results[0].dtype):
            return results
        self._seen.add(site)
        expression = site.scope, site.line, site.columns
        keys: list[object] = [site, (expression, bool(site.gradient)), expression]
        for change in (*_changes(step, results[0], self._formats), *_eps_changes(step, eps)):
            place = _place(step, change.words)
            for key in keys:
                self.changes.setdefault((key, change.words), (change, place, {}))[2][site] = change.compute
        for number, operand in enumerate(step.operands):
            if _is_fittable(step, number) and not is_integer(results[0].dtype):
                # The last key stands for every use of the number.
                for key in [*keys, None]:
                    constant = self.constants.setdefault(
                        (key, operand.data), _Constant(operand.data, _place(step), {})
                    )
                    constant.uses[site] = number
        return results


class MutationSearch:
    """`upstream` names the inputs that are upstream gradients."""

    def __init__(self, function: TracedFunction, upstream: Collection[str]) -> None:
        self._function, self._kept, self._kept_bytes = function, dict[object, Tensors](), 0
        narrow = [name for name in _NARROW if any(x.dtype.name == name for x in function.inputs.values())]
        survey = _Survey(narrow or _NARROW)
        function.evaluate(survey)
        # A change to a whole expression is listed again only if that has more steps than one.
        distinct = {
            (x.words, *sites): (x, place, sites) for x, place, sites in reversed(survey.changes.values())
        }
        mutations = [
            _Mutation(x.cause, x.words + place, x.cost, partial(_MutatedRun, sites), None, _scope(sites))
            for x, place, sites in reversed(distinct.values())
        ]
        for words in dict.fromkeys(x.words for x, *_ in survey.changes.values() if "tf32" in x.words):
            # A library narrows the operands of all its products.
            everywhere = {
                k: x
                for change, _, own in survey.changes.values()
                if change.words == words
                for k, x in own.items()
            }
            if len(everywhere) > 1:
                clause = words.replace("the matrix product", "every matrix product")
                mutations.append(_Mutation("low_precision", clause, 2.5, partial(_MutatedRun, everywhere)))
        for form, place in survey.gelus.items():
            other = "the tanh form of GELU" if form == "none" else "the exact GELU"
            mutations.append(_Mutation("formula", other + place, 0, _OtherGeluRun))
        if survey.underflow:
            mutations.append(_Mutation("low_precision", survey.underflow, 2.5, _UnderflowingRun))
        mutations += _input_mutations(function.inputs, upstream)
        self._mutations = sorted(mutations, key=lambda mutation: mutation.cost)
        self._constants = list({tuple(x.uses): x for x in survey.constants.values()}.values())

    def likeliest(self, name: str, elements: Elements) -> Hypothesis | None:
        """The mutation that best reproduces these elements of the output `name`, if any does."""
        self._runs_left = max(_FEWEST_RUNS, _MOST_WORK // max(self._function.work, 1))
        found, is_gross = [], _misfit(elements, elements.reference) > 4
        for hypothesis in filter(partial(_reproduces, elements), self._hypotheses(name, elements)):
            found.append(hypothesis)
            # No later one could fit better, and none is likelier.
            if is_gross and hypothesis.cost <= 2 and _misfit(elements, hypothesis.prediction) < _NOISE_MISFIT:
                break
        return min(found, key=lambda x: description_length(elements, x), default=None)

    def _hypotheses(self, name: str, elements: Elements) -> Iterator[Hypothesis]:
        def mutated(mutations: list[_Mutation]) -> Iterator[Hypothesis]:
            for x in mutations:
                prediction = self._predict(id(x), x.make_run(), x.inputs, name, elements)
                if prediction is not None:
                    yield _hypothesis(x.cause, x.clause, prediction, x.cost, elements)._replace(scope=x.scope)

        # The likeliest mistakes come first, since a large function has time for only some.
        yield from mutated([x for x in self._mutations if x.cost <= 2])
        for constant in self._constants:
            yield from self._fitted(constant, name, elements)
        yield from mutated([x for x in self._mutations if x.cost > 2])

    def _predict(
        self, key: object, run: Run, inputs: Tensors | None, name: str, elements: Elements
    ) -> Array | None:
        outputs = self._kept.get(key)
        if outputs is None:
            if self._runs_left <= 0:
                return None
            self._runs_left -= 1
            outputs = {
                name: value.data for name, value in self._function.try_to_evaluate(run, inputs).items()
            }
            self._kept_bytes += sum(x.nbytes for x in outputs.values())
            if self._kept_bytes <= _MOST_KEPT_BYTES:
                self._kept[key] = outputs
        if name not in outputs or outputs[name].shape != self._function.outputs[name].shape:
            return None
        return np.asarray(outputs[name].flat[elements.numbers], np.float64)

    def _fitted(self, constant: _Constant, name: str, elements: Elements) -> Iterator[Hypothesis]:
        """Finds the constant's value in the kernel by the secant method, and then rounds it."""

        def predict(value: float) -> Array | None:
            changes: dict[Site, Compute] = {x: partial(_replaced, n, value) for x, n in constant.uses.items()}
            return self._predict((id(constant), value), _MutatedRun(changes), None, name, elements)

        value, current = constant.value, elements.reference
        other = probe = value * (1 + 2.0**-20)
        for _ in range(_FITTING_STEPS):
            nearby = predict(other)
            # A constant that only scales the output says no more than the cause `scaled` does.
            if nearby is None or _factor(elements, nearby) is not None:
                return
            slope = (nearby - current) / (other - value)
            if _misfit(elements, nearby) < _misfit(elements, current):
                value, current = other, nearby
            step = least_squares_slope(elements, slope, current)
            if not np.isfinite(step) or not _misfit(elements, current + step * slope) < 0.9 * _misfit(
                elements, current
            ):
                break
            # Few constants change their sign, and many, such as a base, act through their logarithm.
            other = value + step if step / value > -1 else value / 16
        if value in (constant.value, probe):
            return
        for digits in (1, 2, 3, 4, 6):
            rounded = float(f"{value:.{digits}g}")
            if rounded != constant.value and (prediction := predict(rounded)) is not None:
                clause = _in_place_of(rounded, constant.value) + constant.place
                fitted = _hypothesis("formula", clause, prediction, FITTED_COST + 2 * (digits - 1), elements)
                yield fitted._replace(scope=_scope(constant.uses))


def _hypothesis(cause: str, words: str, prediction: Array, cost: float, elements: Elements) -> Hypothesis:
    factor = _factor(elements, prediction)
    if factor is not None and cost > 0:
        clause = f"the output is the reference times {format_number(factor, 5)}, as it is with {words}"
        return Hypothesis("scaled", clause, prediction, cost)
    return Hypothesis(cause, f"the output matches the reference with {words}", prediction, cost)


def _scope(sites: Collection[Site]) -> str:
    return next(iter(sites)).scope


def _factor(elements: Elements, prediction: Array) -> float | None:
    """The factor by which the prediction differs from the reference, if that is all."""
    usable = np.isfinite(elements.reference) & (elements.reference != 0)
    ratios = prediction[usable] / elements.reference[usable]
    if ratios.size < 2:
        return None
    factor = float(np.median(ratios))
    is_uniform = np.mean(np.abs(ratios - factor) <= 1e-6 * abs(factor - 1)) > 0.99
    return factor if is_uniform and (factor != 1 or np.array_equal(prediction, elements.reference)) else None


def _misfit(elements: Elements, prediction: Array) -> float:
    """The mean square of what the prediction leaves, in allowances."""
    residual = np.where(elements.block.finite, (elements.actual - prediction) / elements.allowance, 0.0)
    return float(np.mean(np.fmin(residual * residual, 1e60)))


def _reproduces(elements: Elements, hypothesis: Hypothesis) -> bool:
    """Beside `explains`, accepts a prediction of a fault that is only a few times the noise."""
    if not hypothesis.prediction.any():
        return False
    if explains(elements, hypothesis):
        return True
    change = hypothesis.prediction - elements.reference
    return bool(
        len(elements) >= 32
        and _misfit(elements, hypothesis.prediction)
        < min(0.4 * _misfit(elements, elements.reference), _NOISE_MISFIT)
        and abs(least_squares_slope(elements, change, elements.reference) - 1) < 0.15
    )


def _place(step: Step, change: str = "") -> str:
    """What follows the words for a change. Nothing, if they name the step and no more is known."""
    line, within = step.site.line, step.part_of.removeprefix("native_").replace("_backward", "")
    within = "scaled_dot_product_attention" if "attention" in within else within.removesuffix("_data")
    words = [f"in {within}"] if within else []
    if step.site.gradient:
        words = [f"in the gradient of {within}" if within else "in the gradient"]
    if line:
        words.append(f"{'of' if step.site.gradient and not within else 'on'} {line}")
    if not words and f" {_noun(step)} " not in f" {change} ":
        words = [f"in {step.name}"]
    return f", {' '.join(words)}" if words else ""


def _input_mutations(inputs: Tensors, upstream: Collection[str]) -> Iterator[_Mutation]:
    for name, x in inputs.items():
        if name in upstream and x.size:
            wrong = {f"ones for {name}: the upstream gradient is ignored": np.ones_like(x)}
            if x.size > 1:
                wrong[f"the first value of the upstream gradient {name} used for all"] = x.flat[:1]
            if x.ndim > 1:
                wrong[f"the first row of the upstream gradient {name} used for all"] = x[(0,) * (x.ndim - 1)]
            for words, values in wrong.items():
                yield _Mutation(
                    "formula", words, 0, inputs={**inputs, name: np.broadcast_to(values, x.shape)}
                )
        elif x.dtype.kind == "f" and x.itemsize > 2:
            for dtype in _NARROW:
                rounded = x.astype(DTYPES[dtype]).astype(x.dtype)
                yield _Mutation(
                    "low_precision", f"{name} rounded to {dtype}", 3, inputs={**inputs, name: rounded}
                )


def _changes(step: Step, result: Array, formats: Collection[str]) -> Iterator[_Change]:
    """The mistakes that a kernel could make in this step."""
    for number, operand in enumerate(step.operands):
        if operand.is_constant:
            yield from _constant_changes(step, number)
        elif operand.data.dtype == bool and step.name in ("where", "masked_fill", "mul"):
            yield from _mask_changes(step, number)
        elif step.kind is Kind.ARITHMETIC and not is_integer(result.dtype):
            yield from _operand_changes(step, number)
    if step.name in ("lt", "le", "gt", "ge"):
        other = {"lt": np.less_equal, "le": np.less, "gt": np.greater_equal, "ge": np.greater}[step.name]
        yield _Change("formula", "the comparison off by one", lambda x: [other(*x.arguments)])
    if step.name in ("eq", "ne"):
        yield _Change("formula", "the mask left out", partial(_with_mask, step.name == "ne"), 1)
    if is_integer(result.dtype):
        return
    tensors = [x.data for x in step.operands if not x.is_constant]
    is_unary = len(tensors) == 1 and tensors[0].shape == result.shape and not step.operands[0].is_constant
    if is_unary and (step.kind in (Kind.FUNCTION, Kind.KINK) or step.name in ("neg", "tril", "triu")):
        yield _Change("formula", f"{step.name} left out", lambda x: x.arguments[:1], 3)
    if step.name in _LOOKALIKES:
        name, function = _LOOKALIKES[step.name]
        yield _Change("formula", f"{name} in place of {step.name}", lambda x: [function(x.arguments[0])], 3)
    if step.kind in (Kind.SUM, Kind.MATMUL):
        yield from _sum_changes(step)
    if step.name == "exp" and result.ndim:
        # A softmax that skips its last tile loses those terms from its numerator and its denominator.
        for lost in _tails(result.shape[-1]):
            words = f"the last {counted(lost, 'exponential')} of {result.shape[-1]:,} left out"
            yield _Change("missing_term", words, partial(_with_results, partial(_without_last, lost)), 6)
    if step.name == "scatter" and len(tensors) == 2:
        # As in cross entropy's gradient, where this is the term of the target.
        yield _Change("missing_term", "the scattered term left out", lambda x: x.arguments[:1])
    if step.kind not in (Kind.MOVE, Kind.THRESHOLD, Kind.KINK, Kind.ORDER):
        yield from _precision_changes(step, formats)


def _eps_changes(step: Step, eps: float) -> Iterator[_Change]:
    """`eps` is what the step before added."""
    if eps and step.name in ("sqrt", "rsqrt"):
        power = 1 if step.name == "sqrt" else -1
        words = f"{format_number(eps)} added after the root, not before it"
        yield _Change("formula", words, lambda x: [(np.sqrt(x.arguments[0] - eps) + eps) ** power], 4)
    elif step.name == "log" or (step.name == "div" and step.operands[1].is_float):
        number, place = (0, "the argument of log") if step.name == "log" else (1, "a denominator")
        for extra in (1e-5, 1e-6, 1e-8, 1e-12):
            add = partial(_changed, number, partial(_plus, extra))
            yield _Change("formula", f"{format_number(extra)} added to {place}", add, 7)


def _constant_changes(step: Step, number: int) -> Iterator[_Change]:
    value = step.arguments[number]
    if isinstance(value, bool | complex) or not np.isfinite(value):
        return
    if step.kind is Kind.ARITHMETIC:
        neutral = 0 if step.name in ("add", "sub") else 1
        if value != neutral:
            words = f"the constant {format_number(value, 6)} left out"
            yield _Change("formula", words, partial(_replaced, number, neutral))
    if step.name == "div" and number == 1 and value > 2 and value % 1 == 0:
        yield _Change("formula", "n - 1 in place of n", partial(_replaced, number, value - 1), 0)
        yield _Change("formula", "n in place of n - 1", partial(_replaced, number, value + 1), 0)
    elif (
        isinstance(value, int)
        and step.name not in ("eq", "ne")
        and not any(x.is_float for x in step.operands)
    ):
        for other in (value - 1, value + 1):
            yield _Change("formula", _in_place_of(other, value), partial(_replaced, number, other))


def _operand_changes(step: Step, number: int) -> Iterator[_Change]:
    noun, which = _NOUNS[step.name], ("first", "second")[number]
    if step.name in ("mul", "div"):
        part = f"{which} factor" if step.name == "mul" else ("numerator", "denominator")[number]
        yield _Change("formula", f"the {part} of a {noun} left out", partial(_filled, number, 1), 4)
    elif np.min(step.arguments[number], initial=0) < -1e4:
        yield _Change("formula", "the mask left out", partial(_filled, number, 0))
    else:
        yield _Change("missing_term", f"the {which} term of the {noun} left out", partial(_filled, number, 0))
        yield _Change(
            "formula", f"the wrong sign for the {which} term of the {noun}", partial(_negated, number), 4
        )


def _mask_changes(step: Step, number: int) -> Iterator[_Change]:
    mask, sizes = step.arguments[number], [np.size(x) for x in step.arguments]
    # A mask that is left out selects the values, and not the one number that fills in for them.
    keeps = step.name == "mul" or (step.name == "where" and sizes[-1] <= sizes[-2])
    yield _Change("formula", "the mask left out", partial(_filled, number, keeps), 1)
    if step.name == "where" and sizes[-1] == sizes[-2]:
        yield _Change("formula", "the first branch never taken", partial(_filled, number, False))
    for shift, way in ((1, "earlier"), (-1, "later")) if mask.ndim and mask.shape[-1] > 1 else ():
        yield _Change("formula", f"the mask off by one, to {way} positions", partial(_shifted, number, shift))


def _sum_changes(step: Step) -> Iterator[_Change]:
    length, noun = _terms(step).size, _noun(step)
    if length < 2:
        return
    if step.name == "mean":
        yield _Change("formula", "n - 1 in place of n", partial(_scaled, length / (length - 1)), 0)
        yield _Change("formula", "a sum in place of the mean", partial(_scaled, length), 4)
    for lost in _tails(length):
        words = f"the last {counted(lost, 'term')} of {length:,} left out of the {noun}"
        yield _Change("missing_term", words, partial(_only_terms, 0, length - lost), 5)
    yield _Change(
        "missing_term", f"the first term left out of the {noun}", partial(_only_terms, 1, length), 5
    )
    for tile in (tile for tile in _TILES if tile < length):
        start = length - (length % tile or tile)
        for which, span in (("first", (0, tile)), ("last", (start, length))):
            words = f"only the {which} {counted(span[1] - span[0], 'term')} of {length:,} in the {noun}"
            yield _Change("missing_term", words, partial(_only_terms, *span), 7)


def _tails(length: int) -> list[int]:
    """The usual sizes of a last tile."""
    return sorted({1, *(length % tile or tile for tile in _TILES if tile < length)}) if length > 1 else []


def _precision_changes(step: Step, formats: Collection[str]) -> Iterator[_Change]:
    noun = _noun(step)
    if step.kind is Kind.MATMUL and not step.operands[0].raw:
        # As float8 attention does to its weights, before or after it divides them by their sum.
        for change in (partial(_rounded, _FLOAT8), _rounded_below_maximum):
            words = f"the first operand of the {noun} rounded to float8_e4m3fn"
            yield _Change(
                "low_precision",
                words + " in each row's own scale" * (change is _rounded_below_maximum),
                partial(_changed, 0, change),
                6,
            )
    if step.nominal.itemsize == 2:
        if step.kind is Kind.CAST:
            truncate = partial(_with_results, partial(_truncated, FORMATS[step.nominal]))
            yield _Change("rounding", f"the cast truncating to {step.nominal.name}", truncate, 6)
        return
    for name in formats if step.kind is not Kind.CAST else ():
        narrow = partial(_with_results, partial(_rounded, _NARROW[name]))
        yield _Change("low_precision", f"the {noun} rounded to {name}", narrow, 6)
    if step.kind is Kind.MATMUL:
        ways = {f"rounded to {name}": partial(_rounded, _NARROW[name]) for name in formats}
        ways |= {"rounded to tf32": partial(_rounded, _TF32), "truncated to tf32": partial(_truncated, _TF32)}
        for words, change in ways.items():
            # tf32 is a default of libraries, and rounds most values as float16 does.
            cost = 2.5 if "tf32" in words else 3
            yield _Change(
                "low_precision", f"the operands of the {noun} {words}", partial(_with_operands, change), cost
            )


def _noun(step: Step) -> str:
    return _NOUNS.get("matmul" if step.kind is Kind.MATMUL else step.name, step.name)


def _may_underflow(step: Step, result: Array) -> bool:
    return step.kind is not Kind.MOVE and result.dtype.kind == "f" and step.nominal.itemsize in (2, 4)


def _underflow_rank(step: Step, result: Array) -> int:
    """1 if some value is subnormal. 2 if a whole row is, which is likelier to matter than its tail."""
    if not _may_underflow(step, result):
        return 0
    sizes = np.atleast_1d(np.abs(result))
    kinds = (sizes, sizes.max(-1, initial=0.0))
    return sum(bool(((x > 0) & (x < FORMATS[step.nominal].smallest_normal)).any()) for x in kinds)


def _is_fittable(step: Step, number: int) -> bool:
    value = step.arguments[number]
    is_number = type(value) in (int, float) and value != 0 and np.isfinite(value)
    return bool(is_number and step.kind in (Kind.ARITHMETIC, Kind.FUNCTION, Kind.KINK))


def _in_place_of(value: float, original: float) -> str:
    return f"{format_number(value, 6)} in place of {format_number(original, 6)}"


def _changed(number: int, change: Callable[[Any], Any], step: Step) -> list[Array]:
    arguments = step.arguments
    arguments[number] = change(arguments[number])
    return step.compute(arguments)


def _replaced(number: int, value: float, step: Step) -> list[Array]:
    return _changed(number, lambda _: value, step)


def _filled(number: int, value: float, step: Step) -> list[Array]:
    return _changed(number, lambda x: np.full_like(x, value), step)


def _plus(term: float, values: Array) -> Array:
    return np.asarray(values + term)


def _negated(number: int, step: Step) -> list[Array]:
    return _changed(number, lambda x: np.asarray(-x), step)


def _shifted(number: int, shift: int, step: Step) -> list[Array]:
    return _changed(number, lambda x: x.take(np.arange(x.shape[-1]) + shift, -1, mode="clip"), step)


def _with_mask(value: bool, step: Step) -> list[Array]:
    return [np.full_like(step.compute(step.arguments)[0], value)]


def _scaled(factor: float, step: Step) -> list[Array]:
    return _with_results(lambda x: x * factor, step)


def _with_results(change: Callable[[Array], Array], step: Step) -> list[Array]:
    return [x if is_integer(x.dtype) else change(x) for x in step.compute(step.arguments)]


def _with_operands(change: Callable[[Array], Array], step: Step) -> list[Array]:
    return step.compute([change(x) for x in step.arguments])


def _terms(step: Step) -> Array:
    """The number of each term in its sum, in a shape that broadcasts to the step's first operand."""
    shape = step.arguments[0].shape
    axes = {axis % len(shape) for axis in ((-1,) if step.kind is Kind.MATMUL else step.axes)}
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return np.arange(np.prod(sizes, dtype=int)).reshape(sizes)


def _only_terms(start: int, stop: int, step: Step) -> list[Array]:
    terms = _terms(step)
    return _changed(0, lambda x: np.where((terms >= start) & (terms < stop), x, 0), step)


def _without_last(count: int, values: Array) -> Array:
    return np.where(np.arange(values.shape[-1]) < values.shape[-1] - count, values, 0.0)


def _rounded(form: FloatFormat, values: Array) -> Array:
    return np.where(np.isfinite(values), values + rounding_error(values, form), values)


def _rounded_below_maximum(values: Array) -> Array:
    largest = np.abs(values).max(-1, keepdims=True, initial=1e-300)
    return np.asarray(_rounded(_FLOAT8, values / largest) * largest)


def _truncated(form: FloatFormat, values: Array) -> Array:
    return round_to_format(values, form, np.trunc)
