"""Traces PyTorch code, with a dispatch mode that turns each ATen op into steps.

The function sees CPU tensors of its own dtypes, so that its casts and autograd's work as usual. Each one only
wraps float64 values. Tensors from outside, such as a module's weights, are copied, and so are never changed.
"""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, cast

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ulpwatch.tensors.arrays import is_array, is_working_on_device, working_device
from ulpwatch.tensors.convert import as_array, as_torch
from ulpwatch.tensors.device import DeviceArray
from ulpwatch.tensors.dtypes import Array, DType, bits_of, is_complex, part_dtype, torch_dtypes
from ulpwatch.tracing.on_device import call_on_device
from ulpwatch.tracing.steps import FLOAT64, Kind, Run, Step, UnmodelledError, Value, call_traced, widest
from ulpwatch.tracing.torch_ops import (
    KINDS,
    NOT_UNIQUE,
    REWRITES,
    cpu_rounding,
    window_size,
    with_arbitrary_signs,
)

aten = torch.ops.aten
_OURS = {theirs: dtype for theirs, dtype in torch_dtypes().items() if bits_of(dtype) >= 8}
# PyTorch has no arithmetic on these. A reference views them as bytes, which are traced from there on.
_ONLY_VIEWED = [getattr(torch, name, None) for name in ("float4_e2m1fn_x2", "int4", "uint4")]
_THEIRS = {dtype: theirs for theirs, dtype in _OURS.items()}
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_OPERAND = object()
_READS_MEMORY = "The reference reads a tensor's memory, as a Triton kernel does. It must be plain PyTorch."


class TracedTensor(torch.Tensor):  # type: ignore[misc]
    """`wide` holds the values, and `value` shares its memory."""

    wide: torch.Tensor
    value: Value
    run: Run
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, wide: torch.Tensor, value: Value, run: Run) -> "TracedTensor":
        dtype = wide.dtype if value.nominal is None else _THEIRS[value.nominal]
        if wide.is_complex():
            dtype = torch.complex128 if dtype == torch.float64 else torch.complex64
        tensor: TracedTensor = cls._make_wrapper_subclass(
            cls, wide.shape, strides=wide.stride(), storage_offset=wide.storage_offset(), dtype=dtype
        )
        tensor.wide, tensor.value, tensor.run = wide, value, run
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        """Outside a run, one that the function has cached acts as an ordinary tensor."""
        args, options = tree_map_only(cls, lambda x: _narrowed(x).cpu(), (args, options or {}))
        return op(*args, **options)

    def numpy(self, *, force: bool = False) -> Any:
        if is_working_on_device():
            raise NotImplementedError("a NumPy view of a tensor on a device")
        return self._lent()

    def _lent(self) -> Any:
        self.run.note_untraced(None) if self.value.nominal else None
        self.run.has_lent_memory = True
        return self.value.data

    @property
    def data(self) -> "TracedTensor":
        return cast(TracedTensor, self.detach())

    @data.setter
    def data(self, other: Any) -> None:
        # Through a view, so that a tensor from outside is traced too.
        other = other.detach()
        with torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(self, other)
        self.wide, self.value = other.wide, other.value

    def data_ptr(self) -> int:
        raise UnmodelledError(_READS_MEMORY)

    def tolist(self) -> Any:
        return self._lent().tolist() if self.ndim else self.item()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"tensor({self.value.data}, dtype={self.dtype})"


def evaluate(
    function: Callable[[dict[str, Any]], Mapping[str, Any]],
    inputs: Mapping[str, Value],
    run: Run,
    requires_grad: Collection[str],
) -> dict[str, Value]:
    tracer = _Tracer(run)
    run.gradient_of = _current_node
    with plain_ops():
        tensors = {name: tracer.given(x).requires_grad_(name in requires_grad) for name, x in inputs.items()}
        memory = {name: x.wide for name, x in tensors.items() if isinstance(x, TracedTensor)}
        with tracer.keeping_gradients(), tracer:
            try:
                outputs = call_traced(function, tensors)
            except RuntimeError as error:
                if "its data is not allocated" not in str(error):
                    raise
                raise UnmodelledError(_READS_MEMORY) from None
    for name, wide in memory.items():
        inputs[name].is_written = tracer.may_have_written(wide)
    values = {}
    for name, output in outputs.items():
        is_own = isinstance(output, TracedTensor) and output.run is run
        values[name] = output.value if is_own else _value_of(_narrowed(output))
    return values


@contextmanager
def plain_ops() -> Iterator[None]:
    """Turns off what would hide a function's steps: compilation, and fused ops that take no float64."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def _current_node() -> tuple[str, int] | None:
    node = torch._C._current_autograd_node()
    return node and (node.name(), node._sequence_nr())


def _narrowed(tensor: Any) -> Any:
    return tensor.wide.to(tensor.dtype) if isinstance(tensor, TracedTensor) else tensor


class _Tracer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        # Each tensor from outside, with its gradient at the start and its copy.
        self._outside: dict[int, tuple[torch.Tensor, Any, TracedTensor]] = {}
        # Their memory, in float64, so that those which share some still do.
        self._storages: dict[tuple[int, torch.dtype], Value] = {}
        # For the memory of each view of a tensor's bits: passes a change on to that tensor.
        self._bit_views: dict[int, Callable[[], object]] = {}
        self._written: set[int] = set()
        # The ops that are being broken up, outermost first, with their arguments.
        self._open: dict[Any, Sequence[Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping it would first import it, which takes seconds.
        return False

    @contextmanager
    def keeping_gradients(self) -> Iterator[None]:
        """Undoes what a `backward()` in the function adds to the gradients of tensors from outside."""
        try:
            yield
        finally:
            for tensor, gradient, _ in self._outside.values():
                if tensor.is_leaf and tensor.grad is not gradient:
                    tensor.grad = gradient

    def may_have_written(self, wide: torch.Tensor) -> bool:
        return self._run.has_lent_memory or wide.untyped_storage().data_ptr() in self._written

    def given(self, value: Value) -> Any:
        dtype = value.data.dtype if value.nominal is None else value.nominal
        return as_torch(value.data.astype(dtype)) if bits_of(dtype) < 8 else self.traced(value)

    def traced(self, value: Value) -> TracedTensor:
        value.data = _placed(value.data)
        return TracedTensor.of(_as_torch(value.data), value, self._run)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if not self._open:
            self._run.remember_place(torch.autograd._get_sequence_nr() - 1)
        return self._dispatch(op, args, options or {})

    def _dispatch(self, op: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        name, schema = op._opname, op._schema
        if op.is_view and args[0].dtype in _ONLY_VIEWED and not _is_composite(op):
            return op(*args, **options)
        if op in (aten.gelu.default, aten.gelu_backward.default):
            options = {"approximate": self._run.gelu_form(options.get("approximate", "none"))}
        if name.startswith("_foreach_"):
            return self._within(op, _for_each(name), args, options)
        if "inplace_view" in _tags(op):
            return self._reshaped_in_place(op, args, options)
        if op.namespace == "prims":
            return self._within(op, op.impl_aten, args, options)
        if _is_composite(op):
            return self._within(op, op.decompose, args, options)
        if "nondeterministic_seeded" in _tags(op) and name not in REWRITES:
            return self._random(op, args, options)
        if schema.is_mutable and (op is aten.copy_.default or _functional(op)):
            return self._in_place(op, args, options)
        if (
            name in REWRITES
            and (result := self._within(op, REWRITES[name], args, options)) is not NotImplemented
        ):
            return result
        if op.is_view or op in _RESHAPES:
            return self._view(op, args, options)
        if name in NOT_UNIQUE:
            raise UnmodelledError(f"The reference calls {name.strip('_')}, and {NOT_UNIQUE[name]}.")
        kind = _kind(op, args, options)
        if kind is None and op in decomposition_table and op not in self._open:
            result = self._within(op, decomposition_table[op], args, options)
            if result is not NotImplemented:
                return result
        if schema.is_mutable:
            raise UnmodelledError(f"The reference calls {op}, which changes its arguments in an unknown way.")
        return self._step(op, kind or Kind.OPAQUE, args, options)

    def _within(self, op: Any, parts: Callable[..., Any], args: Sequence[Any], options: Any) -> Any:
        """Traces `parts` in place of `op`."""
        outer, self._open = self._open, {**self._open, op: args}
        try:
            with self:
                return parts(*args, **options)
        finally:
            self._open = outer

    def _own(self, tensor: torch.Tensor) -> TracedTensor:
        if isinstance(tensor, TracedTensor) and tensor.run is self._run:
            return tensor
        if id(tensor) not in self._outside:
            self._run.note_outside(tensor)
            if tensor.dtype not in _OURS or tensor.layout != torch.strided or tensor.is_nested:
                raise UnmodelledError(f"The reference uses a {tensor.layout} tensor of {tensor.dtype}.")
            self._outside[id(tensor)] = tensor, tensor.grad if tensor.is_leaf else None, self._copied(tensor)
        return self._outside[id(tensor)][2]

    def _copied(self, tensor: torch.Tensor) -> TracedTensor:
        if isinstance(tensor, TracedTensor) or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            return self.traced(self._run.enter(_value_of(_narrowed(tensor))))
        storage = tensor.untyped_storage()
        if (key := (storage.data_ptr(), tensor.dtype)) not in self._storages:
            whole = tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            self._storages[key] = self._run.enter(_value_of(whole))
        memory = self._storages[key]
        wide = _as_torch(memory.data).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return TracedTensor.of(wide, Value(_as_array(wide), memory.nominal, raw=True), self._run)

    def _view(self, op: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        source = self._own(args[0])
        if op is aten.view.dtype and args[1] != source.dtype:
            self._written.add(source.wide.untyped_storage().data_ptr())
            # The bits that the author means are those of the nominal dtype.
            bits = self._converted(source, lambda x: x.to(source.dtype).view(args[1]), args[1])
            self._bit_views[bits.wide.untyped_storage().data_ptr()] = lambda: source.wide.copy_(
                bits.wide.to(args[1]).view(source.dtype)
            )
            return bits
        if op in _RESHAPES:
            # A decomposition may give other strides than the op itself, which the caller counted on.
            views = source.wide.reshape(args[1])
        else:
            views = source.wide if op is aten.view.dtype else op(source.wide, *args[1:], **options)

        def wrapped(view: torch.Tensor) -> TracedTensor:
            is_whole = view.numel() == source.numel() and view.is_contiguous() and source.is_contiguous()
            origin = source.value.from_sum if is_whole else None
            value = replace(source.value, data=_as_array(view), from_sum=origin)
            return TracedTensor.of(view, value, self._run)

        return wrapped(views) if isinstance(views, torch.Tensor) else type(views)(map(wrapped, views))

    def _reshaped_in_place(self, op: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        tensor = args[0]
        if tensor is not self._own(tensor) or op._opname == "set_":
            raise UnmodelledError(f"The reference calls {op} on a tensor that it does not own.")
        rest = tree_map_only(torch.Tensor, lambda x: self._own(x).wide, args[1:])
        wide = tensor.wide.clone() if op._opname.startswith("resize") else tensor.wide.detach()
        self._rebind(tensor, op(wide, *rest, **options))
        return tensor

    def _rebind(self, tensor: TracedTensor, wide: torch.Tensor) -> None:
        """Gives a tensor other values, with their shape."""
        with self:
            tensor.data = TracedTensor.of(wide, Value(_as_array(wide), tensor.value.nominal), self._run)

    def _in_place(self, op: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """Computes out of place, and then copies."""
        outs = [x.name for x in op._schema.arguments if x.is_out]
        targets = [options[name] for name in outs] or [args[0]]
        rest = {name: x for name, x in options.items() if name not in outs}
        results = args[1] if op is aten.copy_.default else self._dispatch(_functional(op), args, rest)
        for target, result in zip(targets, _members(results), strict=True):
            own = self._own(target)
            if outs and own.shape != result.shape:
                self._rebind(own, own.wide.new_zeros(result.shape))
            stored = self._step(aten._to_copy.default, Kind.CAST, [result], {"dtype": own.dtype})
            own.wide.copy_(stored.wide)
            self._written.add(own.wide.untyped_storage().data_ptr())
            is_whole = own.shape == stored.shape and own.is_contiguous()
            own.value.widened_from = stored.value.widened_from if is_whole else None
            own.value.raw, own.value.from_sum = (
                stored.value.raw,
                stored.value.from_sum if is_whole else None,
            )
            if write_back := self._bit_views.get(own.wide.untyped_storage().data_ptr()):
                write_back()
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _random(self, op: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """Draws in the nominal dtype, so that a seed gives the numbers that it gives the kernel."""
        if is_working_on_device():
            raise NotImplementedError("random numbers on a device")
        generators = [x for x in (*args, *options.values()) if isinstance(x, torch.Generator)]
        generator = generators[0] if generators else torch.default_generator
        state = generator.get_state()
        real = tree_map_only(torch.Tensor, lambda x: _narrowed(self._own(x)).clone(), (args, options))
        results = op(*real[0], **real[1])
        if not generator.get_state().equal(state):
            self._run.note_random(op._opname.strip("_"), state.numpy().tobytes())
        given, changed = (
            dict(zip(_argument_names(op)[0], x, strict=False)) | y for x, y in ((args, options), real)
        )
        written = {id(changed[x.name]): given[x.name] for x in op._schema.arguments if x.alias_info}
        for name, target in given.items():
            if id(changed[name]) in written:
                self._in_place(aten.copy_.default, [target, changed[name]], {})
        return tree_map_only(
            torch.Tensor, lambda x: written[id(x)] if id(x) in written else self._own(x), results
        )

    def _converted(
        self, source: TracedTensor, convert: Callable[[Any], Any], dtype: torch.dtype
    ) -> TracedTensor:
        def compute(arguments: Sequence[Any]) -> list[Array]:
            return [_value_of(convert(_as_torch(arguments[0]))).data]

        step = Step("cast", Kind.THRESHOLD, [source.value], compute, _nominal(dtype) or FLOAT64)
        return self.traced(self._run.evaluate(step)[0])

    def _step(self, op: Any, kind: Kind, args: Sequence[Any], options: dict[str, Any]) -> Any:
        # A custom op's GPU kernel may be the very one that is being judged.
        is_plain = op.namespace == "aten" and "pointwise" in _tags(op)
        if kind is Kind.OPAQUE and is_working_on_device() and not is_plain:
            raise NotImplementedError(f"{op} on a device")
        asked = next((x for x in (*args, *options.values()) if isinstance(x, torch.dtype)), None)
        if op is aten._to_copy.default and asked and (not _nominal(asked) or asked.itemsize == 1):
            # A rounding as coarse as float8's is what the author means to compute, not an error.
            return self._converted(self._own(args[0]), lambda x: x.to(asked), asked)
        operands: list[Value] = []
        device = working_device() or "cpu"

        def collect(x: Any, is_number: bool = False) -> Any:
            if isinstance(x, torch.Tensor) or (is_number and isinstance(x, int | float | complex)):
                operands.append(self._own(x).value if isinstance(x, torch.Tensor) else Value(x))
                return _OPERAND
            return _widened(x) if isinstance(x, torch.dtype) else device if isinstance(x, torch.device) else x

        def argument(name: str, x: Any) -> Any:
            # Not recursive, since that cycle would keep the operands until a garbage collection.
            return list(map(collect, x)) if isinstance(x, list | tuple) else collect(x, name in numbers)

        names, numbers = _argument_names(op)
        template = list(map(argument, names, args))
        keywords = {name: argument(name, x) for name, x in options.items() if name != "pin_memory"}
        returned: list[Any] = []

        def compute(arguments: Sequence[Any]) -> list[Array]:
            results = _call_in_float64(op, template, keywords, arguments)
            returned[:] = [with_arbitrary_signs(op._opname, results)]
            return [_as_array(x) for x in _members(returned[0]) if isinstance(x, torch.Tensor)]

        floats = [x for x in operands if x.nominal]
        # A tensor with no axes does not widen the others.
        promoted = widest(x.nominal for x in [x for x in floats if x.data.ndim] or floats if x.nominal)
        nominal = _nominal(asked) or promoted or _OURS[torch.get_default_dtype()]
        if op._opname == "abs" and is_complex(operands[0].data.dtype):
            kind = Kind.FUNCTION
        step = Step(_step_name(op, kind, options), kind, operands, compute, nominal)
        if kind in (Kind.SUM, Kind.ORDER):
            step.axes = _summed_axes(args) if kind is Kind.SUM else _ranked_axis(op, args, options)
        step.terms = window_size(op._opname, args) if step.name == "pool" else 0
        within = [each._opname for each in self._open]
        for each, given in (*self._open.items(), (op, args)):
            step.on_cpu = step.on_cpu or cpu_rounding(each._opname, given, step, within)
        step.part_of = next((x.strip("_") for x in within if x not in KINDS), "")
        values = iter(self._run.evaluate(step))
        # A run that knows a product's one result does not compute it.
        returned = returned or [args[0]]
        wrapped = [
            self.traced(next(values)) if isinstance(x, torch.Tensor) else x for x in _members(returned[0])
        ]
        return type(returned[0])(wrapped) if isinstance(returned[0], list | tuple) else wrapped[0]


def _call_in_float64(op: Any, template: list[Any], keywords: dict[str, Any], arguments: Sequence[Any]) -> Any:
    def call(operands: Sequence[Any], **more: Any) -> Any:
        remaining = iter(operands)

        def filled(x: Any) -> Any:
            if isinstance(x, list):
                return [next(remaining) if member is _OPERAND else member for member in x]
            return next(remaining) if x is _OPERAND else x

        positional = list(map(filled, template))
        named = {name: filled(x) for name, x in keywords.items()} | more
        if is_working_on_device():
            return call_on_device(op, dict(zip(_argument_names(op)[0], positional, strict=False)) | named)
        return op(*positional, **named)

    operands = [_as_torch(x) if is_array(x) else x for x in arguments]
    try:
        results = call(operands)
        narrow = [
            x.dtype for x in _members(results) if isinstance(x, torch.Tensor) and _widened(x.dtype) != x.dtype
        ]
        if narrow and "dtype" in _argument_names(op)[0]:
            results = call(operands, dtype=_widened(narrow[0]))
        elif narrow:
            # Integers gave floats of the default dtype.
            results = call([x.double() if isinstance(x, torch.Tensor) else x for x in operands])
    except (NotImplementedError, RuntimeError) as error:
        if op.namespace == "aten" and "not implemented for" not in str(error):
            raise
        raise UnmodelledError(f"The reference calls {op}, which does not run in float64: {error}") from None
    tensors = [x for x in _members(results) if isinstance(x, torch.Tensor)]
    if any(
        x.layout != torch.strided or x.dtype not in _OURS or _widened(x.dtype) != x.dtype for x in tensors
    ):
        raise UnmodelledError(f"The reference calls {op}, which gives no dense float64 tensor.")
    if "empty" in op._opname:
        return results.zero_()
    return (
        tree_map_only(torch.Tensor, torch.Tensor.resolve_conj, results)
        if any(map(torch.is_conj, tensors))
        else results
    )


def _value_of(tensor: Any) -> Value:
    """A copy of a tensor that is not traced."""
    return Value.of_input(_placed(as_array(tensor, stays=is_working_on_device())))


def _placed(values: Any) -> Array:
    """On the device on which the check is computed."""
    return cast(Array, DeviceArray.on(working_device(), values) if is_working_on_device() else values)


def _as_array(wide: torch.Tensor) -> Array:
    return _placed(wide.numpy() if wide.is_cpu else DeviceArray(wide))


def _as_torch(values: Array) -> torch.Tensor:
    if isinstance(placed := _placed(values), DeviceArray):
        return placed.tensor.view(_THEIRS[placed.dtype])
    return torch.from_numpy(values if min(values.strides, default=0) >= 0 else values.copy())


def _members(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _nominal(dtype: torch.dtype | None) -> DType | None:
    if dtype is not None and dtype not in _OURS:
        raise UnmodelledError(f"The reference uses the dtype {dtype}.")
    return part_dtype(_OURS[dtype]) if dtype and (dtype.is_floating_point or dtype.is_complex) else None


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


@cache
def _is_composite(op: Any) -> bool:
    """Whether PyTorch itself writes the op with others. Autograd has usually broken such an op up already."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(op.namespace == "aten" and has_kernel(op.name(), "CompositeImplicitAutograd"))


@cache
def _tags(op: Any) -> frozenset[str]:
    return frozenset(tag.name for tag in op.tags)


@cache
def _argument_names(op: Any) -> tuple[list[str], set[str]]:
    """All the names, and those of the arguments that take part in the computation if they are numbers."""
    arguments = op._schema.arguments
    numbers = {
        x.name for x in arguments if any(word in str(x.type) for word in ("Tensor", "number", "float"))
    }
    return [x.name for x in arguments], numbers | {"diagonal"}


@cache
def _functional(op: Any) -> Any:
    """The out-of-place form of an op that ends in _ or takes `out`, or None."""
    wanted = [(x.name, str(x.type)) for x in op._schema.arguments if not x.is_out]
    name = op._opname if len(wanted) < len(op._schema.arguments) else op._opname.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name.replace("__i", "__"), None)
    for overload in packet.overloads() if packet else ():
        schema = getattr(packet, overload)._schema
        given = [(x.name, str(x.type)) for x in schema.arguments]
        if not schema.is_mutable and given[: len(wanted)] == wanted and not given[len(wanted) :][4:]:
            return getattr(packet, overload)
    return None


def _for_each(name: str) -> Callable[..., Any]:
    """An optimiser's `_foreach` op, as a loop."""
    single = name.removeprefix("_foreach_").replace("maximum", "clamp_min").replace("minimum", "clamp_max")

    def loop(*args: Any, **options: Any) -> Any:
        count = next(len(x) for x in args if isinstance(x, list))
        rows = [[x[number] if isinstance(x, list) else x for x in args] for number in range(count)]
        if single.startswith("addc"):
            results = [getattr(aten, single)(*row[:3], value=row[3] if row[3:] else 1) for row in rows]
        else:
            results = [getattr(aten, single)(*row, **options) for row in rows]
        return None if single.endswith("_") else results

    return loop


def _kind(op: Any, args: Sequence[Any], options: dict[str, Any]) -> Kind | None:
    name, given = op._opname, dict(zip(_argument_names(op)[0], args, strict=False)) | options
    if op.namespace != "aten":
        return None
    if name in ("scatter_reduce", "index_reduce") or given.get("reduce"):
        kinds = {"sum": Kind.SCATTER, "add": Kind.SCATTER, "amax": Kind.MOVE, "amin": Kind.MOVE}
        return kinds.get(given["reduce"], Kind.OPAQUE)
    if given.get("accumulate"):
        return Kind.SCATTER
    if op in (aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default):
        return Kind.MOVE
    return KINDS.get(name)


def _step_name(op: Any, kind: Kind, options: dict[str, Any]) -> str:
    name: str = op._opname
    if kind is Kind.LINEAR and name not in ("col2im", "unfold_backward"):
        return "pool" if "pool" in name else "product"
    return "stable_sort" if options.get("stable") else "cast" if name == "_to_copy" else name


def _ranked_axis(op: Any, args: Sequence[Any], options: dict[str, Any]) -> tuple[int, ...]:
    defaults = {x.name: x.default_value for x in op._schema.arguments}
    axis = (defaults | dict(zip(defaults, args, strict=False)) | options).get("dim")
    return () if axis is None else (axis,)


def _summed_axes(args: Sequence[Any]) -> tuple[int, ...]:
    every = tuple(range(args[0].ndim))
    return tuple(args[1]) if every and len(args) > 1 and args[1] else every
