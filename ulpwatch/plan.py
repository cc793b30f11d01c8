"""A plan says which tensors a check has and how each output is judged. It holds no tensor's values.

`verify` and `compare` make a plan from their arguments, and a suite makes one from each case. From there
they share one path, in execution/check.py.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from ulpwatch.errors import InputError, unknown
from ulpwatch.ops import bind_op
from ulpwatch.ops.base import BoundOp
from ulpwatch.ops.quantize import Quantize, bind_quantize
from ulpwatch.rules.base import Rule
from ulpwatch.scan.sampling import Selection
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.layout import Layout, TensorType


@dataclass(frozen=True)
class Operand:
    """The dtype, shape and strides of an input or output."""

    type: TensorType
    layout: Layout

    @classmethod
    def of(cls, tensor: Array) -> Self:
        return cls(TensorType.of(tensor), Layout.of(tensor))


@dataclass(frozen=True)
class OutputPlan:
    """One output, and how it is judged."""

    operand: Operand
    # The op that computes its reference. None if the expected values come from elsewhere.
    bound_op: BoundOp | None
    rules: list[Rule]
    # The input whose memory it shares, if the kernel works in place.
    alias: str | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    inputs: dict[str, Operand]
    # The first is the main output. Each further one becomes a part of its report.
    outputs: dict[str, OutputPlan] = field(default_factory=dict)
    selection: Selection

    @property
    def main(self) -> OutputPlan:
        return next(iter(self.outputs.values()))

    @property
    def operands(self) -> dict[str, Operand]:
        return {**self.inputs, **{name: output.operand for name, output in self.outputs.items()}}


def bind_outputs(main: BoundOp, names: Iterable[str]) -> dict[str, BoundOp]:
    """The op that computes each named output. `out` comes first, whether it is named or not."""
    further, bound_ops = main.op.further_outputs(), {"out": main}
    for name in names:
        if name in further:
            bound_ops[name] = bind_op(further[name], main.types, main.precision)
        elif name != "out":
            raise InputError(unknown(f"{main.op.name} output", name, ["out", *further]))
    return bind_quantize(main, main.op, bound_ops) if isinstance(main.op, Quantize) else bound_ops
