"""The op with other parameters, as a similar function, or with inputs left out, swapped or transposed."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any, Literal, get_args, get_origin

import numpy as np

from ulpwatch.diagnose.failure import finite_median
from ulpwatch.diagnose.hypothesis import FITTED_COST, Hypothesis, explains, least_squares_slope
from ulpwatch.diagnose.op_slice import OpSlice, OpWithInputs
from ulpwatch.diagnose.wording import format_number
from ulpwatch.errors import InputError
from ulpwatch.ops.activations import ACTIVATIONS, Gelu, GeluQuick, Silu
from ulpwatch.ops.convolution import Conv2d
from ulpwatch.ops.elementwise import FUNCTIONS, PIECEWISE, Binary, Unary
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.gemm_params import GEMM_ACTIVATIONS
from ulpwatch.ops.matmul import Matmul, MulMat
from ulpwatch.ops.reductions import Reduction
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.tensors.dtypes import Array, widen

# Parameters that do not change a real result, and those that the op's family tries in a way of its own.
_NOT_VARIED = {"conj_a", "conj_b", "compute_dtype", "fast_path", "causal", "align", "eps", "left", "right"}
# Angles wrap around, which defeats a plain fit.
_NOT_FITTED = {"freq_base", "freq_scale", "beta_fast", "beta_slow"}
_MEANINGS = {
    "geglu": "the tanh form of GELU",
    "geglu_erf": "the erf form of GELU",
    "geglu_quick": "the quick form of GELU",
    "swiglu": "SiLU",
    "normal": "neighbours are paired",
    "neox": "the halves are paired",
    "mrope": "each section is one run of pairs",
    "imrope": "the sections are interleaved",
}
_SIMILAR_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    'the erf form of GELU, approximate = "none"': Gelu().function,
    'the tanh form of GELU, approximate = "tanh"': Gelu(approximate="tanh").function,
    "the quick form of GELU, x sigmoid(1.702 x)": GeluQuick().function,
    "SiLU, x sigmoid(x)": Silu().function,
    "the tanh form of GELU without its term 0.044715 x^3": lambda x: (
        x * (1 + np.tanh(math.sqrt(2 / math.pi) * x)) / 2
    ),
}
_OPERATORS = {"a + b": np.add, "a - b": np.subtract, "a * b": np.multiply, "a / b": np.divide}
# The cost of a different op. It is above that of a fitted factor or offset, which says as much where both
# hold: expm1 is exp minus 1.
_ANOTHER_OP = FITTED_COST + 5
_LARGEST_COPY = 2**24


def variant_hypotheses(op_slice: OpSlice) -> Iterator[Hypothesis]:
    for kind in (_other_choices, _other_numbers, _other_functions, _other_inputs, _other_layouts):
        for hypothesis in kind(op_slice):
            # Among so many, one would match any constant output: the sign of positive numbers is 1.
            finite = hypothesis.prediction[np.isfinite(hypothesis.prediction)]
            if finite.size and np.ptp(finite):
                yield hypothesis


def numeric_params(call: OpWithInputs) -> dict[str, float]:
    """The parameters that are real numbers, with the defaults that depend on the inputs filled in."""
    fields, scalars = type(call.op).model_fields, call.op.scalars(call.types)
    numbers = {name: x for name, x in scalars.items() if name in fields.keys() - _NOT_VARIED}
    return {
        name: float(x) for name, x in numbers.items() if isinstance(x, float) or name in ("alpha", "beta")
    }


def with_parameter(op_slice: OpSlice, name: str, value: float) -> Array:
    """The prediction with this parameter changed, or the reference if the op refuses the value."""
    op = op_slice.whole.op
    try:
        other = type(op).parse({**dict(op), name: value})
        other.output_shape(op_slice.whole.types)
    except InputError:
        return op_slice.elements.reference
    return op_slice.predict(other) if op_slice.op == op else op_slice.predict_whole(other)


def fitted_parameter(op_slice: OpSlice, name: str, value: float) -> Iterator[Hypothesis]:
    """Hypotheses for a fitted value: its roundings to a few digits if they fit, or else itself."""
    if not math.isfinite(value):
        return
    choices = {float(f"{value:.{digits}g}"): FITTED_COST + digits for digits in (4, 3, 2, 1)}
    round_ones = [x for rounded, cost in choices.items() for x in _with_number(op_slice, name, rounded, cost)]
    matching = [x for x in round_ones if explains(op_slice.elements, x)]
    yield from matching or _with_number(op_slice, name, value, FITTED_COST + 8)


def _with_number(op_slice: OpSlice, name: str, value: float, cost: float) -> Iterator[Hypothesis]:
    declared = numeric_params(op_slice.whole)[name]
    used, meant = (format_number(x, 7) if math.isfinite(x) else "no limit" for x in (value, declared))
    if used != meant:
        clause = f"the output matches {name} = {used}, not {meant}"
        yield Hypothesis("formula", clause, with_parameter(op_slice, name, value), cost)


def _other_numbers(op_slice: OpSlice) -> Iterator[Hypothesis]:
    elements = op_slice.elements
    for name, declared in numeric_params(op_slice.whole).items():
        default = type(op_slice.whole.op).model_fields[name].default
        usual = {declared, 1.0 if default is None else float(default.real)}
        if name == "scale":
            dim = next(iter(op_slice.inputs.values())).shape[-1]
            usual |= {1.0, 1 / dim, dim**-0.5, declared * math.log(2), declared / math.log(2)}
        if name == "freq_base":
            usual |= {1e5, 5e5, 1e6}
        if name == "freq_scale":
            usual |= {1 / declared, 0.5, 0.25, 0.125}
        for value in sorted(usual - {declared}):
            yield from _with_number(op_slice, name, value, 2)
        if name in _NOT_FITTED or not math.isfinite(declared):
            continue
        change = _derivative(op_slice, name, declared)[1]
        # A parameter that only scales the output is no likelier to be wrong than any other factor.
        ratios = (change / elements.reference)[elements.block.finite & (elements.reference != 0)]
        if ratios.any() and not np.allclose(ratios, ratios[0], 1e-3, 0):
            yield from fitted_parameter(op_slice, name, _fit(op_slice, name, usual))


def _fit(op_slice: OpSlice, name: str, usual: set[float]) -> float:
    """Gauss-Newton, from the nearest of the usual values."""
    elements = op_slice.elements

    def distance(value: float) -> float:
        return float(
            np.nansum(np.abs(elements.actual - with_parameter(op_slice, name, value)) / elements.allowance)
        )

    value = min(sorted(filter(math.isfinite, usual)), key=distance)
    for robust in [True] * 5 + [False] * 3:
        start, change = _derivative(op_slice, name, value)
        # Far from the answer, the least linear elements would mislead a least-squares step.
        steps = ((elements.actual - start) / change)[
            np.abs(change) * (abs(value) or 1) > 8 * elements.allowance
        ]
        step = finite_median(steps) if robust and steps.size else least_squares_slope(elements, change, start)
        if not math.isfinite(step):
            break
        value += step if name != "scale" else float(np.clip(step, -abs(value) / 2, abs(value)))
    return value


def _derivative(op_slice: OpSlice, name: str, value: float) -> tuple[Array, Array]:
    start, step = with_parameter(op_slice, name, value), 1e-6 * (abs(value) or 1)
    return start, (with_parameter(op_slice, name, value + step) - start) / step


def _other_choices(op_slice: OpSlice) -> Iterator[Hypothesis]:
    op, types = op_slice.whole.op, op_slice.whole.types
    # How a scaled product is stored is no choice of its slice, which is already decoded.
    for name, declared in () if isinstance(op, ScaledMatmul) else op:
        for value in _choices(op_slice.whole, name) if name not in _NOT_VARIED else ():
            with suppress(InputError):
                other = type(op).parse({**dict(op), name: value})
                # A convolution that misplaces its windows still fills the output that it was given.
                if other != op and (
                    isinstance(op, Conv2d) or other.output_shape(types) == op.output_shape(types)
                ):
                    meaning = f" ({_MEANINGS[value]})" if value in _MEANINGS else ""
                    meant = op.scalars(types)[name] if declared is None else declared
                    clause = (
                        f"the output matches {name} = {json.dumps(value)}{meaning}, not {json.dumps(meant)}"
                    )
                    yield Hypothesis("formula", clause, op_slice.predict_whole(other), 1)


def _choices(call: OpWithInputs, name: str) -> list[Any]:
    field, value = type(call.op).model_fields[name], getattr(call.op, name)
    if get_origin(field.annotation) is Literal:
        return list(get_args(field.annotation))
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, tuple):
        return list(
            dict.fromkeys([field.default, value[::-1], value[2:] + value[:2], value[1::-1] + value[:1:-1]])
        )
    if name == "activation":
        return list(GEMM_ACTIVATIONS)
    if name == "axis" and isinstance(call.op, Reduction):
        return list(range(call.inputs["x"].ndim))
    return []


def _other_functions(op_slice: OpSlice) -> Iterator[Hypothesis]:
    op, x = op_slice.op, op_slice.wide
    if isinstance(op, Gelu | GeluQuick | Silu):
        yield from _similar_activations(op_slice, x["x"], 1.0)
    if type(op) is Gemm and op.activation in ("gelu", "silu"):
        linear = op.model_copy(update={"activation": "none"})
        before = linear.reference({name: values for name, values in x.items() if name != "scale_d"})
        yield from _similar_activations(op_slice, before, x.get("scale_d", 1.0))
    if isinstance(op, Unary):
        kinds = [kind for kind in (*FUNCTIONS, *ACTIVATIONS, *PIECEWISE) if kind.name != "clamp"]
        results = {kind.name: kind().reference(x) for kind in kinds} | {
            "ties rounded to even": np.rint(x["x"])
        }
        for words, result in results.items():
            yield Hypothesis(
                "formula",
                f"the output matches {words}, not {op.name}",
                op_slice.at_elements(result),
                _ANOTHER_OP,
            )
    for words, operator in _OPERATORS.items() if isinstance(op, Binary) else ():
        yield Hypothesis(
            "formula",
            f"the output matches {words}",
            op_slice.at_elements(operator(x["a"], x["b"])),
            _ANOTHER_OP,
        )


def _similar_activations(op_slice: OpSlice, argument: Array, factor: Array | float) -> Iterator[Hypothesis]:
    for words, function in _SIMILAR_ACTIVATIONS.items():
        yield Hypothesis(
            "formula", f"the output matches {words}", op_slice.at_elements(function(argument) * factor)
        )


def _other_inputs(op_slice: OpSlice) -> Iterator[Hypothesis]:
    op, inputs = op_slice.whole
    # A scaled product's own hypotheses cover its scales and zero points.
    for name in inputs.keys() & (("bias",) if isinstance(op, ScaledMatmul) else op.optional_inputs):
        added = name in ("bias", "c", "mask")
        neutral = np.broadcast_to(np.float32(-np.inf if name == "sinks" else not added), inputs[name].shape)
        cause = "missing_term" if added and name != "mask" else "formula"
        clause = f"the output matches {op.name} without its input {name}"
        yield Hypothesis(cause, clause, op_slice.predict_whole(None, **{name: neutral}))
    names = [name for name in inputs if name not in op.index_inputs]
    for first, second in combinations(names, 2):
        if inputs[first].shape == inputs[second].shape and inputs[first].size > 1:
            swapped = op_slice.predict_whole(None, **{first: inputs[second], second: inputs[first]})
            yield Hypothesis("formula", f"the output matches {first} and {second} swapped", swapped, 4)
    for name in names if not op.moves else ():
        if inputs[name].shape == op_slice.failure.actual.shape:
            own = np.atleast_1d(inputs[name])[
                np.unravel_index(op_slice.elements.numbers, op_slice.failure.shape)
            ]
            yield Hypothesis("formula", f"the output is the input {name}, unchanged", widen(own), 4)


def _other_layouts(op_slice: OpSlice) -> Iterator[Hypothesis]:
    for name in "ab" if isinstance(op_slice.whole.op, Matmul | Gemm | MulMat | ScaledMatmul) else ():
        x = op_slice.whole.inputs[name]
        if x.ndim < 2 or min(x.shape[-2:]) < 2 or x.size > _LARGEST_COPY:
            continue
        layouts = {"read as column-major": x.reshape(x.mT.shape).mT}
        if x.shape != x.mT.shape:
            layouts["stored as column-major and read as row-major"] = x.mT.reshape(x.shape)
        for words, other in layouts.items():
            clause = f"the output matches {name} transposed: {words}"
            yield Hypothesis("transposed", clause, op_slice.predict_whole(None, **{name: other}), 3)
