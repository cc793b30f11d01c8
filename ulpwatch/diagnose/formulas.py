"""The hypotheses for an op: those of its family, and those that change only its inputs or parameters."""

from collections.abc import Iterator

import numpy as np

from ulpwatch.comparison.report import Finding
from ulpwatch.diagnose.attention import Heads
from ulpwatch.diagnose.crop import Crop
from ulpwatch.diagnose.dots import Dots
from ulpwatch.diagnose.hypothesis import Hypothesis
from ulpwatch.diagnose.rows import NormRows, SoftmaxRows
from ulpwatch.diagnose.wording import finding, number
from ulpwatch.ops.activations import Gelu, GeluQuick, Silu
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.base import Op
from ulpwatch.ops.functions import Unary
from ulpwatch.ops.movement import PadReflect1d
from ulpwatch.ops.normalisation import LayerNorm, RmsNorm, Softmax
from ulpwatch.tensors.dtypes import dtype_of
from ulpwatch.tensors.rounding import flush_to_zero

Family = Dots | SoftmaxRows | NormRows | Heads


def family_of(crop: Crop) -> Family | None:
    if isinstance(crop.op, Softmax):
        return SoftmaxRows(crop)
    if isinstance(crop.op, RmsNorm | LayerNorm):
        return NormRows(crop, crop.op)
    return Heads(crop, crop.op) if isinstance(crop.op, Attention) else Dots.of(crop)


def of_op(crop: Crop, family: Family | None) -> Iterator[Hypothesis]:
    yield from family.hypotheses() if family else ()
    yield from _flushed_inputs(crop)
    yield from _ignored_inputs(crop)
    if isinstance(crop.op, Gelu | GeluQuick | Silu):
        yield from _other_activations(crop)
    if isinstance(crop.op, PadReflect1d):
        yield from _other_paddings(crop, crop.op)


def is_smooth(crop: Crop) -> bool:
    """Whether neighbouring arguments of a function have nearly the same error."""
    if not isinstance(crop.op, Unary):
        return False
    points = crop.points
    _, first = np.unique(crop.wide["x"], return_index=True)
    errors = np.arcsinh((points.actual - points.reference) / points.unit)[first]
    return bool(len(first) >= 32 and np.abs(np.diff(errors)).mean() < np.abs(errors).mean() / 4)


def other_function(crop: Crop) -> Finding | None:
    if not is_smooth(crop):
        return None
    worst = int(crop.points.block.error.argmax())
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


def _ignored_inputs(crop: Crop) -> Iterator[Hypothesis]:
    for name in crop.op.optional_inputs:
        if name in crop.wide:
            added = name in ("bias", "c", "mask")
            neutral = np.full_like(crop.wide[name], 0 if added else 1)
            cause = "missing_term" if added and name != "mask" else "formula"
            clause = f"the output matches {crop.op.name} without its input {name}"
            yield Hypothesis(cause, clause, crop.predict(None, **{name: neutral}))


def _other_activations(crop: Crop) -> Iterator[Hypothesis]:
    forms: dict[str, Op] = {
        'the erf form of GELU, approximate = "none"': Gelu(),
        'the tanh form of GELU, approximate = "tanh"': Gelu(approximate="tanh"),
        "the quick form of GELU, x sigmoid(1.702 x)": GeluQuick(),
        "SiLU, x sigmoid(x)": Silu(),
    }
    for words, op in forms.items():
        if op != crop.op:
            yield Hypothesis("formula", f"the output matches {words}", crop.predict(op))
    x = crop.wide["x"]
    clause = "the output matches the tanh form of GELU without its term 0.044715 x^3"
    yield Hypothesis("formula", clause, crop.flat(x * (1 + np.tanh(np.sqrt(2 / np.pi) * x)) / 2))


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
