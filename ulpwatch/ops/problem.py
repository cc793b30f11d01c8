"""An op applied to inputs of known types: everything that the checks need from it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.ops.base import Op, Tensors, Types
from ulpwatch.ops.precision import Arithmetic, Precision
from ulpwatch.tensors.dtypes import Array, DType, Shape, format_of, is_complex, is_integer, widen
from ulpwatch.tensors.layout import TensorType


@dataclass(frozen=True)
class Problem:
    op: Op
    types: Types
    precision: Precision
    output_shape: Shape

    @property
    def dot_length(self) -> int | None:
        return self.op.dot_length(self.types)

    def check_output(self, output: TensorType) -> None:
        if output.shape != self.output_shape:
            raise InputError(
                f"this {self.op.name} has shape {list(self.output_shape)}, not {list(output.shape)}"
            )
        if not is_complex(output.dtype) and any(is_complex(tensor.dtype) for tensor in self.types.values()):
            raise InputError(f"{self.op.name} of complex inputs is complex, not {output.dtype.name}")

    def solve(
        self, inputs: Tensors, output: DType, needs: Collection[str | None]
    ) -> tuple[Array, dict[str, Array]]:
        """The reference, and those of `bound` and `noise` that are in `needs`."""
        wide = {name: widen(tensor) for name, tensor in inputs.items()}
        aids = {}
        with np.errstate(all="ignore"):
            reference = np.asarray(self.op.reference(wide))
            exact = self._is_integer_arithmetic(output)
            if "bound" in needs or exact:
                aids["bound"] = np.asarray(self.op.reference({name: np.abs(x) for name, x in wide.items()}))
            if exact and aids["bound"].max(initial=0) >= 2.0**53:
                raise InputError(
                    "these integers reach 2**53, beyond which the float64 reference is not exact"
                )
            if "noise" in needs:
                noise = 0.0 if exact else self._noise(wide, reference, output)
                # An overflowed or undefined allowance must not accept everything.
                aids["noise"] = np.broadcast_to(np.where(np.isfinite(noise), noise, 0.0), reference.shape)
        return reference, {name: aid for name, aid in aids.items() if name in needs}

    def _is_integer_arithmetic(self, output: DType) -> bool:
        integers = all(
            is_integer(dtype) for dtype in [output, *(tensor.dtype for tensor in self.types.values())]
        )
        return integers and self.op.polynomial and self.precision.accumulate in (None, "int32")

    def _noise(self, wide: Tensors, reference: Array, output: DType) -> Array | float:
        arithmetic = Arithmetic.derive(
            self.precision, [tensor.dtype for tensor in self.types.values()], output
        )
        noise = self.op.noise(wide, reference, arithmetic)
        if not self.precision.flush_to_zero:
            return noise
        flushed = {name: _flush(values, self.types[name].dtype) for name, values in wide.items()}
        lost = np.abs(_flush(np.asarray(self.op.reference(flushed)), output) - reference)
        return np.asarray(noise + np.maximum(lost, np.abs(_flush(reference, output) - reference)) / 2)


def _flush(values: Array, dtype: DType) -> Array:
    return (
        values
        if is_integer(dtype)
        else np.where(np.abs(values) < format_of(dtype).smallest_normal, 0, values)
    )
