"""The base classes of ops, `BoundOp` (an op with its input types), and shape helpers that ops share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.error_model.budget import Budget, Emulation
from ulpwatch.error_model.precision import Arithmetic, Precision
from ulpwatch.errors import InputError
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import (
    Array,
    DType,
    Index,
    Shape,
    Tensors,
    integer_range,
    is_complex,
    is_integer,
    widen,
)
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.parallel import Slicer
from ulpwatch.tensors.rounding import flush_to_zero, round_to
from ulpwatch.validation import Model

Types = Mapping[str, TensorType]
# A box of an output.
Region = tuple[slice, ...]
# For each input's last axes, the output's axis that it runs along, counted from the end. None, or no entry,
# means that every output element may need the whole axis.
InputAxes = Mapping[str, tuple[int | None, ...]]
_STORED_SAMPLES = 48


@dataclass(frozen=True)
class ReferenceRequest:
    """What an op needs to know of the output in order to compute its reference.

    `strides` count elements, for each input and for `out`. `index` holds the sampled elements, or None for
    all.
    """

    dtype: DType
    strides: Mapping[str, tuple[int, ...]]
    precision: Precision
    elements_to_validate: int = -1
    index: Index | None = None


class Op(Model):
    """An operation with a reference and an error model. An instance holds the op's parameters.

    A subclass sets `name` and `inputs`, declares its parameters as pydantic fields, and implements
    `output_shape`, `reference` and `noise`. Everything else is optional.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    optional_inputs: ClassVar[tuple[str, ...]] = ()
    # Whether the op only adds and multiplies. It then takes complex numbers, and keeps integers exact.
    polynomial: ClassVar[bool] = False
    # Whether the op only copies values, and computes none.
    moves: ClassVar[bool] = False
    # Inputs that hold indices. They stay integers, and their generated values are in `index_range`.
    index_inputs: ClassVar[tuple[str, ...]] = ()
    # Inputs whose dtype says nothing about the kernel's arithmetic, such as a 16-bit mask.
    side_inputs: ClassVar[tuple[str, ...]] = ()
    # Inputs that only weight the terms of a sum, and so cannot make them cancel.
    weighting_inputs: ClassVar[tuple[str, ...]] = ()
    # Whether an integer output stops at the ends of its range.
    saturates: ClassVar[bool] = False
    # Parameters whose single value is a list. To sweep one, a suite must give a list of lists.
    list_params: ClassVar[tuple[str, ...]] = ()
    # The input that holds the output's old contents, if the op changes only part of it.
    destination: ClassVar[str | None] = None
    # About how many elements a tile and its inputs may have. See `tiles`.
    tile_elements: ClassVar[int] = 2**20
    # How many of the output's last axes go into one `product_budget`, if not all.
    product_rank: ClassVar[int | None] = None
    # Whether the op saves work by computing only `_wanted_rows`, a mask over all but the output's last axis.
    skips_rows: ClassVar[bool] = False
    _wanted_rows: Array | None = PrivateAttr(None)

    @property
    def is_built_in(self) -> bool:
        """False for a plugin, which may inherit from a built-in op and yet compute in another way."""
        return type(self).__module__.startswith("ulpwatch.ops.")

    @abstractmethod
    def output_shape(self, types: Types) -> Shape:
        """The output's shape. Raises InputError for inputs that do not fit together or fit the parameters."""

    @abstractmethod
    def reference(self, x: Tensors) -> Array:
        """The result in float64 (or complex128), from inputs that are already that wide.

        Raises InputError for values that the op cannot take, such as an index out of range.
        """

    @abstractmethod
    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | float:
        """The size of a correct kernel's error at each element, before the output is rounded.

        `auto` allows twice this. A value that is negative or not finite allows nothing.
        """

    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget:
        """The noise split by source. By default it is one part, all of which may be systematic."""
        return Budget(arithmetic=self.noise(x, reference, arithmetic))

    def usual_steps(self, x: Tensors) -> Array:
        """Steps that lose what a kernel's do, to be traced. `reference` may avoid their cancellation."""
        return self.reference(x)

    def emulations(self, x: Tensors, arithmetic: Arithmetic, at: Slicer) -> Iterator[Emulation]:
        """The results of correct kernels that store an intermediate value in 16 bits.

        The bias test accepts an output that matches one. `at` picks the wanted elements from anything that
        broadcasts to the output.
        """
        yield from ()

    def out_of_range(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array | None:
        """A mask of the outputs that a correct kernel may lose to intermediate overflow or underflow."""
        return None

    def dot_length(self, types: Types) -> int | None:
        """The number of terms in each output, if the op is a dot product."""
        return None

    def rescales_every(self, types: Types) -> int | None:
        """The number of terms in a dot product that share their scales, if not all do."""
        return None

    def precision(self, types: Types, declared: Precision) -> Precision:
        """What the kernel declares, with anything that the op's own parameters add to it."""
        return declared

    def index_range(self, name: str, types: Types) -> int:
        """How many different values this one of `index_inputs` may take."""
        raise NotImplementedError

    def check_indices(self, inputs: Tensors) -> None:
        """Raises InputError for a bad index that `reference` would miss in the tiles of a sample."""

    def further_outputs(self) -> dict[str, "Op"]:
        """Optional outputs beside `out`, each as the op that computes it from the same inputs."""
        return {}

    def at(self, inputs: Tensors, index: Index) -> tuple["Op", Tensors] | None:
        """A smaller op and its inputs, whose flattened output is this one's at `index`.

        None means that the whole output must be computed.
        """
        return None

    def input_axes(self, types: Types) -> InputAxes | None:
        """How the op can be cut into tiles, if it can. An axis that no input runs along stays whole."""
        return None

    def tile(self, inputs: Tensors, region: Region, shape: Shape) -> tuple["Op", Tensors]:
        """The op and the inputs that give this region of an output of this shape."""
        axes = self.input_axes({name: TensorType.of(x) for name, x in inputs.items()}) or {}
        return self, {name: cut_along(x, axes.get(name, ()), region, shape) for name, x in inputs.items()}

    @property
    def needs_survey(self) -> bool:
        """Whether the budget of a tile depends on the other tiles."""
        return False

    def surveyed(self, tiles: Iterable[tuple[Region, "Op", Tensors]], shape: Shape) -> "Op":
        """The op with whatever the budgets of its tiles need to know of all of them."""
        raise NotImplementedError

    def with_float4_axes(self, given: Mapping[str, object], inputs: Tensors) -> Tensors:
        """`inputs` are the tensors `given`, as arrays. The op may know better how they were packed."""
        return inputs

    def decoded_inputs(self, inputs: Tensors) -> tuple["Op", Tensors] | None:
        """The same op on inputs that hold their values plainly, if these may be packed or swizzled."""
        return None

    def unit_of_work(self, shapes: Mapping[str, Shape]) -> int | None:
        """How many elements `reference` works on at once, if it loops. The shapes are not checked yet."""
        return None

    def working_reference(self, inputs: Tensors, request: ReferenceRequest) -> Array | None:
        """The result in the op's own compute type, if it defines one. Flat if `request.index` is given."""
        return None

    def scalars(self, types: Types) -> dict[str, Any]:
        """The parameters as a kernel receives them, with every default filled in."""
        return self.model_dump()


class Elementwise(Op):
    """An op whose inputs broadcast to the output, and whose elements do not depend on each other."""

    def input_axes(self, types: Types) -> InputAxes:
        return {name: last_axes(len(x.shape)) for name, x in types.items()}


class Rowwise(Op):
    """An op that takes each row of `x`, along its last axis, to the same row of the output."""

    def input_axes(self, types: Types) -> InputAxes:
        return {"x": (*last_axes(len(types["x"].shape) - 1, 1), None)}


class BudgetedOp(Op):
    """An op that implements `budget`, and so splits its noise by source, in place of `noise`."""

    @abstractmethod
    def budget(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Budget: ...

    def noise(self, x: Tensors, reference: Array, arithmetic: Arithmetic) -> Array:
        return self.budget(x, reference, arithmetic).noise


@dataclass(frozen=True)
class BoundOp:
    """An op bound to inputs of known dtypes and shapes, and to a declared precision. `bind_op` makes one."""

    op: Op
    types: Types
    precision: Precision
    output_shape: Shape
    # Of a tile: `Arithmetic.product_share`.
    product_share: float = field(default=1.0, kw_only=True)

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
        if output.dtype.kind == "b" and self.op.polynomial and not self.op.moves:
            raise InputError(f"{self.op.name} gives numbers, which a bool output cannot hold")

    def widened(self, inputs: Tensors) -> Tensors:
        """The inputs in float64, apart from indices and 64-bit integers that are only copied."""
        kept = self._moves_long_integers
        return {name: x if kept or name in self.op.index_inputs else widen(x) for name, x in inputs.items()}

    @property
    def _moves_long_integers(self) -> bool:
        """Whether the op only copies 64-bit integers, which float64 could not hold exactly."""
        dtypes = {x.dtype for name, x in self.types.items() if name not in self.op.index_inputs}
        return self.op.moves and dtypes in ({np.dtype(np.int64)}, {np.dtype(np.uint64)})

    def reference(self, wide: Tensors, output: DType) -> Array:
        if self._is_integer_arithmetic(output) and not self._moves_long_integers:
            magnitudes = self.op.reference({name: np.abs(values) for name, values in wide.items()})
            if not np.max(np.abs(magnitudes), initial=0) < 2.0**53:
                raise InputError(
                    "these integers reach 2**53, beyond which the float64 reference is not exact"
                )
        reference = asarray(self.op.reference(wide))
        saturates = self.op.saturates and is_integer(output)
        return np.clip(reference, *integer_range(output)) if saturates else reference

    def noise(self, wide: Tensors, reference: Array, output: DType) -> Array:
        return sanitise_noise(self.budget(wide, reference, output).noise)

    def budget(self, wide: Tensors, reference: Array, output: DType) -> Budget:
        if self._is_integer_arithmetic(output):
            return Budget(arithmetic=0.0)
        with np.errstate(all="ignore"):
            arithmetic = self.arithmetic(output)
            budget = self.op.budget(wide, reference, arithmetic)
            if self.precision.flush_to_zero:
                budget += Budget(flush=self._flush_error(wide, reference, output) / 2)
            if arithmetic.stored and arithmetic.stored.bits > 8 and not (self.op.moves or is_integer(output)):
                budget += self._stored_budget(wide, reference, output)
        return budget

    def arithmetic(self, output: DType) -> Arithmetic:
        derived = Arithmetic.derive(self.precision, list(self._numbers.values()), output, self.operand_dtypes)
        if self.product_share != 1:
            derived = replace(derived, product_share=self.product_share)
        if derived.unit and derived.unit.is_coarse and not derived.promote_every:
            # These units take no scales, so their sums must leave them wherever a scale changes.
            return replace(derived, promote_every=self.op.rescales_every(self.types))
        return derived

    @property
    def operand_dtypes(self) -> list[DType]:
        """Those of the inputs that a product would multiply, and not of a bias or a scale."""
        return [dtype for name, dtype in self._numbers.items() if name in self.op.inputs]

    @property
    def _numbers(self) -> dict[str, DType]:
        ignored = self.op.index_inputs + self.op.side_inputs
        return {name: tensor.dtype for name, tensor in self.types.items() if name not in ignored}

    def _is_integer_arithmetic(self, output: DType) -> bool:
        integers = all(
            is_integer(dtype) for dtype in [output, *(tensor.dtype for tensor in self.types.values())]
        )
        return integers and self.op.polynomial and self.precision.accumulate in (None, "int32")

    def _stored_budget(self, wide: Tensors, reference: Array, output: DType) -> Budget:
        """The error of storing every value between two steps in the declared dtype, from tracing the op."""
        # Imported here, so that other checks do not pay for it.
        from ulpwatch.tracing.function import TracedFunction

        traced = TracedFunction(lambda x: {"out": self.op.usual_steps(x)}, wide, "numpy")
        rounded = {"out": round_to(reference, output)}
        estimate = traced.estimate(rounded, self.arithmetic(output), _STORED_SAMPLES)["out"]
        # Elements may share a stored value, such as a row's scale, so its error need not average out.
        return Budget(intermediate=estimate.noise, correlated_error=estimate.noise / 2)

    def _flush_error(self, wide: Tensors, reference: Array, output: DType) -> Array:
        """How far the result moves if subnormal inputs and outputs are flushed to zero."""
        flushed = {name: flush_to_zero(values, self.types[name].dtype) for name, values in wide.items()}
        lost = np.abs(flush_to_zero(asarray(self.op.reference(flushed)), output) - reference)
        return asarray(np.maximum(lost, np.abs(flush_to_zero(reference, output) - reference)))


def sanitise_noise(noise: Array) -> Array:
    """Zeroes noise that is negative or not finite, since an infinite allowance would accept anything."""
    return np.where(np.isfinite(noise), np.maximum(noise, 0.0), 0.0)


def last_axes(count: int, before: int = 0) -> tuple[int, ...]:
    """For `InputAxes`: the output's last `count` axes that come before its last `before`."""
    return tuple(range(-before - count, -before))


def cut_along(values: Array, axes: tuple[int | None, ...], region: Region, shape: Shape) -> Array:
    """What a region of the output needs of an input. Neighbours share the entries of a shorter axis."""
    for own, axis in zip(range(values.ndim - 1, -1, -1), reversed(axes), strict=False):
        if axis is not None and (size := values.shape[own]) > 1:
            span = region[axis]
            wanted = span if size == shape[axis] else np.arange(span.start, span.stop) * size // shape[axis]
            values = values[(*[slice(None)] * own, wanted)]
    return values


def checked_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"axis {axis} is out of range for shape {list(shape)}")
    return axis % len(shape)


def broadcast(first: Shape, second: Shape, what: str) -> Shape:
    """NumPy's broadcast of two shapes. `what` names them in the error."""
    rank = max(len(first), len(second))
    pairs = list(zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise InputError(f"{what} {list(first)} and {list(second)} are unequal and do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def repeats_into(small: Shape, large: Shape) -> bool:
    """ggml's broadcasting: counted from the last axis, each size divides its counterpart."""
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a == b or (a > 0 and b % a == 0) for a, b in pairs)


def with_rank(values: Array, rank: int) -> Array:
    """With leading axes of size 1, up to this rank."""
    return values.reshape((1,) * (rank - values.ndim) + values.shape)


def tiled(values: Array, shape: Shape) -> Array:
    """Each axis repeated end to end, or cut short, to fit `shape`."""
    values = with_rank(values, len(shape))
    return values[np.ix_(*(np.arange(size) % own for size, own in zip(shape, values.shape, strict=True)))]


def checked_indices(indices: Array, count: int, name: str) -> Array:
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.size:
        raise InputError(f"the index {outside[0]} is out of range for a size of {count}", f"inputs.{name}")
    return indices.astype(np.intp)
