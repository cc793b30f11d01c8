"""The hypotheses for an op: those of its family, and those that any op can have.

A family is a class for ops of one structure. It has `hypotheses()` and `intermediates()`.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_causes.attention import AttentionFamily
from ulpwatch.diagnose.op_causes.dots import DotFamily
from ulpwatch.diagnose.op_causes.intermediates import Intermediate
from ulpwatch.diagnose.op_causes.norms import NormFamily, SoftmaxFamily
from ulpwatch.diagnose.op_causes.rope import RopeFamily
from ulpwatch.diagnose.op_causes.variants import numeric_params, variant_hypotheses, with_parameter
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.diagnose.wording import finding, format_number
from ulpwatch.ops.activations import Glu
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.elementwise import Unary
from ulpwatch.ops.movement import PadReflect1d
from ulpwatch.ops.normalisation import LayerNorm, RmsNorm, SoftMax, Softmax
from ulpwatch.ops.rope import Rope
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, dtype_of, widen
from ulpwatch.tensors.rounding import flush_to_zero

Family = DotFamily | SoftmaxFamily | NormFamily | AttentionFamily | RopeFamily


def family_of(op_slice: OpSlice) -> Family | None:
    if isinstance(op_slice.op, Softmax | SoftMax) and "sinks" not in op_slice.inputs:
        return SoftmaxFamily(op_slice)
    if isinstance(op_slice.op, RmsNorm | LayerNorm):
        return NormFamily(op_slice, op_slice.op)
    if isinstance(op_slice.op, Rope):
        return RopeFamily(op_slice, op_slice.op)
    return (
        AttentionFamily(op_slice, op_slice.op)
        if isinstance(op_slice.op, Attention)
        else DotFamily.of(op_slice)
    )


def op_hypotheses(op_slice: OpSlice, family: Family | None) -> Iterator[Hypothesis]:
    yield from family.hypotheses() if family else ()
    yield from variant_hypotheses(op_slice)
    yield from _flushed_inputs(op_slice)
    if isinstance(op_slice.op, PadReflect1d):
        yield from _other_paddings(op_slice, op_slice.op)
    if isinstance(op_slice.op, SoftMax) and "sinks" in op_slice.inputs:
        yield from _other_sinks(op_slice, op_slice.op)


def intermediates_of(op_slice: OpSlice, family: Family | None) -> Iterator[Intermediate]:
    def given(name: str, values: Array) -> Array:
        if name in op_slice.wide:
            return op_slice.predict(None, **{name: values})
        return with_parameter(op_slice, name, float(values))

    yield from family.intermediates() if family else ()
    constants = {name: x for name, x in op_slice.wide.items() if name in op_slice.op.side_inputs}
    for name, values in (constants | numeric_params(op_slice.whole)).items():
        yield Intermediate(name, np.asarray(values), partial(given, name))
    if isinstance(op_slice.op, Glu) and op_slice.op.variant != "swiglu_oai":
        b = op_slice.wide["b"]
        gate = op_slice.op.reference({**op_slice.wide, "b": np.ones_like(b)})
        yield Intermediate("the gate", gate, lambda x: op_slice.at_elements(x * b))


def is_smooth(op_slice: OpSlice) -> bool:
    """Whether the error is a smooth function of a unary op's argument.

    It is, if the errors at neighbouring arguments differ by under a quarter of their size.
    """
    if not isinstance(op_slice.op, Unary):
        return False
    elements = op_slice.elements
    _, first = np.unique(op_slice.wide["x"], return_index=True)
    errors = np.arcsinh((elements.actual - elements.reference) / elements.allowance)[first]
    return bool(len(first) >= 32 and np.abs(np.diff(errors)).mean() < np.abs(errors).mean() / 4)


def other_function(op_slice: OpSlice) -> Finding | None:
    """A finding for a smooth error, which points to another formula or constant, and not to rounding."""
    if not (is_smooth(op_slice) and np.ptp(op_slice.elements.actual) > 0):
        return None
    worst = int(np.where(op_slice.elements.block.finite, op_slice.elements.block.error, 0).argmax())
    size, argument = (
        format_number(op_slice.elements.block.error[worst]),
        format_number(op_slice.wide["x"][worst]),
    )
    clause = (
        f"the error is a smooth function of x, as from another formula or constant: {size} at x = {argument}"
    )
    return finding("formula", clause, op_slice.sample_size)


def _flushed_inputs(op_slice: OpSlice) -> Iterator[Hypothesis]:
    kept = {name: flush_to_zero(x, dtype_of(op_slice.inputs[name])) for name, x in op_slice.wide.items()}
    if names := [
        name for name, x in kept.items() if np.count_nonzero(x) < np.count_nonzero(op_slice.wide[name])
    ]:
        clause = f"the output matches the subnormal values of {' and '.join(names)} flushed to zero"
        prediction = op_slice.predict(None, **kept)
        yield Hypothesis("flush_to_zero", clause, prediction, -2)
        both = flush_to_zero(prediction, op_slice.elements.dtype)
        yield Hypothesis("flush_to_zero", f"{clause}, and subnormal results too", both, -1)


def _other_sinks(op_slice: OpSlice, op: SoftMax) -> Iterator[Hypothesis]:
    sinks = widen(op_slice.whole.inputs["sinks"])
    others = {
        "multiplied by scale": sinks * op.scale,
        "taken from the first head for all": np.full_like(sinks, sinks[0]),
        "taken from the next head": np.roll(sinks, -1),
        "taken from the previous head": np.roll(sinks, 1),
    }
    for words, other in others.items():
        clause = f"the output matches sinks {words}"
        yield Hypothesis("formula", clause, op_slice.predict_whole(None, sinks=other), 2)


def _other_paddings(op_slice: OpSlice, op: PadReflect1d) -> Iterator[Hypothesis]:
    x, widths = op_slice.wide["x"], ((0, 0), (op.left, op.right))
    right, columns = op.reference(op_slice.wide), np.arange(op.left + x.shape[1] + op.right)
    paddings = {
        "repeats the edge element, so its values are 1 place off": np.pad(x, widths, "symmetric"),
        "holds only copies of the edge element": np.pad(x, widths, "edge"),
        "wraps around to the row's other end": np.pad(x, widths, "wrap"),
    }
    sides = {"": columns >= 0, "left ": columns < op.left, "right ": columns >= op.left}
    for words, padded in paddings.items():
        for side, where in sides.items():
            clause = f"the {side}padding {words} (left = {op.left}, right = {op.right})"
            yield Hypothesis("shifted", clause, op_slice.at_elements(np.where(where, padded, right)))
