"""The hypotheses for an op: those of its family, and those that any op can have."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.op_causes.attention import Heads
from ulpwatch.diagnose.op_causes.dots import Dots
from ulpwatch.diagnose.op_causes.intermediates import Stage
from ulpwatch.diagnose.op_causes.norms import NormRows, SoftmaxRows
from ulpwatch.diagnose.op_causes.rope import Turns
from ulpwatch.diagnose.op_causes.variants import numbers_of, variants, with_parameter
from ulpwatch.diagnose.op_slice import Crop
from ulpwatch.diagnose.wording import finding, number
from ulpwatch.ops.activations import Glu
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.elementwise import Unary
from ulpwatch.ops.movement import PadReflect1d
from ulpwatch.ops.normalisation import LayerNorm, RmsNorm, SoftMax, Softmax
from ulpwatch.ops.rope import Rope
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, dtype_of
from ulpwatch.tensors.rounding import flush_to_zero

Family = Dots | SoftmaxRows | NormRows | Heads | Turns


def family_of(crop: Crop) -> Family | None:
    if isinstance(crop.op, Softmax | SoftMax):
        return SoftmaxRows(crop)
    if isinstance(crop.op, RmsNorm | LayerNorm):
        return NormRows(crop, crop.op)
    if isinstance(crop.op, Rope):
        return Turns(crop, crop.op)
    return Heads(crop, crop.op) if isinstance(crop.op, Attention) else Dots.of(crop)


def of_op(crop: Crop, family: Family | None) -> Iterator[Hypothesis]:
    yield from family.hypotheses() if family else ()
    yield from variants(crop)
    yield from _flushed_inputs(crop)
    if isinstance(crop.op, PadReflect1d):
        yield from _other_paddings(crop, crop.op)


def stages_of(crop: Crop, family: Family | None) -> Iterator[Stage]:
    def given(name: str, values: Array) -> Array:
        if name in crop.wide:
            return crop.predict(None, **{name: values})
        return with_parameter(crop, name, float(values))

    yield from family.stages() if family else ()
    constants = {name: x for name, x in crop.wide.items() if name in crop.op.side_inputs}
    for name, values in (constants | numbers_of(crop.whole)).items():
        yield Stage(name, np.asarray(values), partial(given, name))
    if isinstance(crop.op, Glu) and crop.op.variant != "swiglu_oai":
        b = crop.wide["b"]
        gate = crop.op.reference({**crop.wide, "b": np.ones_like(b)})
        yield Stage("the gate", gate, lambda x: crop.flat(x * b))


def is_smooth(crop: Crop) -> bool:
    """Whether neighbouring arguments of a function have nearly the same error."""
    if not isinstance(crop.op, Unary):
        return False
    points = crop.points
    _, first = np.unique(crop.wide["x"], return_index=True)
    errors = np.arcsinh((points.actual - points.reference) / points.unit)[first]
    return bool(len(first) >= 32 and np.abs(np.diff(errors)).mean() < np.abs(errors).mean() / 4)


def other_function(crop: Crop) -> Finding | None:
    if not (is_smooth(crop) and np.ptp(crop.points.actual) > 0):
        return None
    worst = int(np.where(crop.points.block.finite, crop.points.block.error, 0).argmax())
    size, argument = number(crop.points.block.error[worst]), number(crop.wide["x"][worst])
    clause = (
        f"the error is a smooth function of x, as from another formula or constant: {size} at x = {argument}"
    )
    return finding("formula", clause, crop.examined)


def _flushed_inputs(crop: Crop) -> Iterator[Hypothesis]:
    kept = {name: flush_to_zero(x, dtype_of(crop.inputs[name])) for name, x in crop.wide.items()}
    if names := [name for name, x in kept.items() if np.count_nonzero(x) < np.count_nonzero(crop.wide[name])]:
        clause = f"the output matches the subnormal values of {' and '.join(names)} flushed to zero"
        prediction = crop.predict(None, **kept)
        yield Hypothesis("flush_to_zero", clause, prediction, -2)
        both = flush_to_zero(prediction, crop.points.dtype)
        yield Hypothesis("flush_to_zero", f"{clause}, and subnormal results too", both, -1)


def _other_paddings(crop: Crop, op: PadReflect1d) -> Iterator[Hypothesis]:
    x, widths = crop.wide["x"], ((0, 0), (op.left, op.right))
    right, columns = op.reference(crop.wide), np.arange(op.left + x.shape[1] + op.right)
    paddings = {
        "repeats the edge element, so its values are 1 place off": np.pad(x, widths, "symmetric"),
        "holds only copies of the edge element": np.pad(x, widths, "edge"),
        "wraps around to the row's other end": np.pad(x, widths, "wrap"),
    }
    sides = {"": columns >= 0, "left ": columns < op.left, "right ": columns >= op.left}
    for words, padded in paddings.items():
        for side, where in sides.items():
            clause = f"the {side}padding {words} (left = {op.left}, right = {op.right})"
            yield Hypothesis("shifted", clause, crop.flat(np.where(where, padded, right)))
