"""Checks tensors, or a kernel that can be called, against a function in this process."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ulpwatch.diagnose.causes.buffers import prepend_findings
from ulpwatch.error_model.hardware import Hardware, hardware_of
from ulpwatch.errors import InputError, MismatchError, within
from ulpwatch.execution.check import CheckedCall, CheckedOutputs
from ulpwatch.execution.function_check import (
    check_function,
    check_upstream_layouts,
    function_plan,
    same_bits,
    without_verdict,
)
from ulpwatch.execution.placement import Options, on_device_first
from ulpwatch.function_reference import LocalReference
from ulpwatch.kernel_calls import (
    UpstreamLayout,
    call_by_name,
    gradient_name,
    gradients,
    laid_out,
    named_outputs,
    require_differentiable,
    upstream_gradient,
    with_backward,
)
from ulpwatch.ops.base import Op
from ulpwatch.report.model import Finding
from ulpwatch.scan.judge import check_comparable
from ulpwatch.tensors.arrays import OnDevice, or_on_host
from ulpwatch.tensors.convert import as_array, as_field_array, as_torch, is_torch
from ulpwatch.tensors.dtypes import Array, Tensors, dtype_of, is_integer, widen
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tracing.function import TracedFunction
from ulpwatch.tracing.steps import UnmodelledError

# Marks, among a traced function's results, an input as the function left it.
_AFTER = "after the call: "


class KernelCall(NamedTuple):
    """What one call of a kernel gave."""

    # The outputs, and then the gradients.
    outputs: dict[str, Array]
    # The inputs that it changed, as it left them.
    changed: dict[str, Array]
    # The upstream gradients, by the name of their output.
    upstream: dict[str, Array]
    # The floating-point outputs that autograd does not follow.
    detached: Sequence[str] = ()
    # The device that holds its outputs, or else its inputs.
    hardware: Hardware | None = None


@dataclass(frozen=True)
class Arguments:
    """The arguments of a kernel and its reference."""

    # As the user gave them, and as arrays.
    given: dict[str, Any]
    arrays: dict[str, Array]
    params: dict[str, Any]
    # Whether these arrays, and those of the kernel's outputs, stay on their GPU.
    stays: bool

    @classmethod
    def of(
        cls, inputs: object, params: object, options: Options, op: Op | None = None, outputs: object = None
    ) -> "Arguments":
        """An input that is a plain number, a text or None is passed on as a param."""
        stays = options.stays_on_device(outputs, inputs, op)
        if not isinstance(inputs, Mapping):
            raise InputError('expected tensors by name, as in {"a": a, "b": b}', "inputs")
        if not isinstance(params, Mapping | None):
            raise InputError('expected values by name, as in {"eps": 1e-6}', "params")
        if both := inputs.keys() & (params or {}).keys():
            raise InputError("an input has this name too", f"params.{min(both)}")
        every = {**inputs, **(params or {})}
        given = {
            name: x
            for name, x in every.items()
            if hasattr(x, "__dlpack__") or (name in inputs and not isinstance(x, int | float | str | None))
        }
        arrays = {name: as_field_array(f"inputs.{name}", x, stays) for name, x in given.items()}
        return cls(given, arrays, {name: x for name, x in every.items() if name not in given}, stays)

    def read(self, field: str, output: object) -> Array:
        return as_field_array(field, output, self.stays)

    @property
    def requiring_grad(self) -> list[str]:
        return [name for name, x in self.given.items() if is_torch(x) and x.requires_grad]

    @property
    def leaves(self) -> list[str]:
        """The inputs whose gradients are checked."""
        floats = [name for name, x in self.arrays.items() if not is_integer(x.dtype)]
        if not floats:
            raise InputError("there is no floating-point input to differentiate by", "backward")
        return self.requiring_grad or floats


@dataclass(frozen=True)
class _FunctionCheck:
    reference: Callable[..., Any]
    arguments: Arguments
    options: Options

    def of_kernel(self, kernel: Callable[..., Any], backward: bool) -> CheckedOutputs:
        call = call_kernel(kernel, self.arguments, "contiguous" if backward else None)
        checked = self.of_call(call, may_update=True)
        if any(output.report.failed for output in checked.values()):
            return checked

        def run_kernel(upstream: Tensors, layout: UpstreamLayout) -> Tensors:
            try:
                return call_kernel(kernel, self.arguments, layout, upstream).outputs
            except Exception as error:
                error.add_note(f"The upstream gradient was {layout}, as autograd's may be.")
                raise

        def check(upstream: Tensors, actuals: Tensors) -> CheckedOutputs:
            again = KernelCall({**actuals}, {}, {**upstream}, hardware=call.hardware)
            return self.of_call(again, may_update=False)

        return check_upstream_layouts(checked, call.upstream, call.upstream, run_kernel, check)

    def of_call(self, call: KernelCall, may_update: bool) -> CheckedOutputs:
        def check(*groups: dict[str, Array]) -> CheckedOutputs:
            outputs, changed, upstream, inputs = groups
            placed = replace(self, arguments=replace(self.arguments, arrays=inputs))
            return placed._judged(
                call._replace(outputs=outputs, changed=changed, upstream=upstream), may_update
            )

        return on_device_first(check, call.outputs, call.changed, call.upstream, self.arguments.arrays)

    def _judged(self, call: KernelCall, may_update: bool) -> CheckedOutputs:
        checks, selection, _, precision = self.options
        upstream = {gradient_name(name): x for name, x in call.upstream.items()}
        try:
            function = self._traced(call.upstream)
        except UnmodelledError as error:
            actuals = call.outputs or call.changed
            return without_verdict(function_plan(actuals, checks, selection), actuals, str(error))
        returned = [name for name in function.outputs if not name.startswith(_AFTER)]
        _require_same_names(call.outputs, returned)
        inputs = self.arguments.arrays
        updated = [x for x in inputs if not _same_values(function.outputs[_AFTER + x], inputs[x])]
        # A reference may also change an input only to save memory, which a kernel need not copy.
        # One that no output depends on is state, such as a running mean.
        is_in_place = bool(call.changed or not returned)
        judged = [x for x in updated if may_update and (is_in_place or function.ignores(x, returned))]
        actuals = call.outputs | {_AFTER + name: call.changed.get(name, inputs[name]) for name in judged}
        if not actuals:
            raise InputError("the reference returns nothing, so there is nothing to check")
        for name, actual in actuals.items():
            with within(name.removeprefix(_AFTER) if len(actuals) > 1 else "actual"):
                check_comparable(
                    TensorType.of(actual), TensorType.of(function.outputs[name]), "the reference"
                )
        checked = check_function(
            function_plan(actuals, checks, selection),
            LocalReference(function, upstream),
            actuals,
            precision.on(call.hardware),
            [dtype_of(x) for x in inputs.values()],
        )
        checked = {_part_name(name, returned): output for name, output in checked.items()}
        if may_update and (unjudged := [name for name in updated if name not in judged]):
            message = f"The reference changes {', '.join(unjudged)} in place. The kernel does not."
            checked = _with_warning(checked, "in_place", message)
        if call.detached and any(output.report.failed for output in checked.values()):
            message = (
                f"The kernel passes no gradient through its output {', '.join(call.detached)}. If that is "
                "intended, detach it in the reference too."
            )
            checked = _with_warning(checked, "detached", message)
        return with_modified_inputs(checked, [name for name in call.changed if name not in updated])

    def _traced(self, upstream: Tensors) -> TracedFunction:
        """In the inputs' own framework, unless the reference is written in the other one."""
        arguments = self.arguments

        def forward(tensors: dict[str, Any]) -> Mapping[str, Any]:
            results = named_outputs(call_by_name(self.reference, tensors, arguments.params))
            return results | {_AFTER + name: x.detach() if is_torch(x) else x for name, x in tensors.items()}

        def traced(framework: str) -> TracedFunction:
            if not upstream:
                return TracedFunction(
                    forward, arguments.arrays, framework, arguments.requiring_grad, self.reference
                )
            inputs = arguments.arrays | {gradient_name(name): x for name, x in upstream.items()}
            both = with_backward(forward, arguments.leaves, upstream)
            return TracedFunction(both, inputs, framework, arguments.leaves, self.reference)

        own, other = (
            ("torch", "numpy") if any(map(is_torch, arguments.given.values())) else ("numpy", "torch")
        )
        if not upstream and _named_frameworks(self.reference) == {other}:
            # It may name that one only for a constant, as in np.sqrt(64), and then fails on its tensors.
            with suppress(AttributeError, TypeError):
                return traced(other)
        return traced(own)


def check_function_outputs(
    reference: Callable[..., Any], inputs: object, params: object, actual: object, options: Options
) -> CheckedCall:
    arguments = Arguments.of(inputs, params, options, outputs=actual)
    outputs = {name: arguments.read("actual", x) for name, x in named_outputs(actual).items()}
    checked = _FunctionCheck(reference, arguments, options).of_call(
        KernelCall(outputs, {}, {}), may_update=False
    )
    return CheckedCall(checked, arguments.arrays, options.precision, arguments.params)


def check_function_kernel(
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    inputs: object,
    params: object,
    options: Options,
    backward: bool,
) -> CheckedCall:
    arguments = Arguments.of(inputs, params, options)
    checked = _FunctionCheck(reference, arguments, options).of_kernel(kernel, backward)
    return CheckedCall(checked, arguments.arrays, options.precision, arguments.params)


def call_kernel(
    kernel: Callable[..., Any],
    arguments: Arguments,
    layout: UpstreamLayout | None = None,
    upstream: Tensors | None = None,
) -> KernelCall:
    """Calls the kernel on copies of the inputs. With a `layout`, its backward pass runs too."""
    tensors = {name: _copy(x, arguments.arrays[name]) for name, x in arguments.given.items()}
    if layout is None:
        tensors |= {name: tensors[name].requires_grad_() for name in arguments.requiring_grad}
        outputs = named_outputs(call_by_name(kernel, tensors, arguments.params))
        changed = _changed(tensors, arguments.arrays)
        return KernelCall(_arrays(outputs, arguments), changed, {}, hardware=hardware_of(outputs, tensors))
    if not all(map(is_torch, tensors.values())):
        raise InputError(
            "the inputs must be PyTorch tensors, since autograd runs the backward pass", "backward"
        )
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        leaves = {name: _copy(tensors[name]).requires_grad_() for name in arguments.leaves}
        # Copies, since autograd refuses to change a leaf in place.
        tensors = {name: _copy(leaves.get(name, x), detach=False) for name, x in tensors.items()}
        outputs = named_outputs(call_by_name(kernel, tensors, arguments.params))
        arrays = _arrays(outputs, arguments)
        handed, before = {}, {}
        require_differentiable(outputs, "kernel")
        # One that the kernel leaves out of autograd gets one too, since the reference's may count.
        for name in (
            name for name, x in outputs.items() if is_torch(x) and not is_integer(arrays[name].dtype)
        ):
            values = (upstream or {}).get(name)
            if values is None:
                values = upstream_gradient(name, arrays[name].shape, arrays[name].dtype.name)
            handed[name] = laid_out(as_torch(values).to(outputs[name].device), layout)
            before[name] = as_array(handed[name]).copy()
        found = _arrays(gradients(outputs, handed, leaves), arguments)
    if taken := (found.keys() | map(gradient_name, handed)) & (arrays.keys() | tensors.keys()):
        raise InputError(f"a gradient needs the name {min(taken)}; rename that input or output", "backward")
    changed = _changed(tensors, arguments.arrays)
    changed |= {gradient_name(name): x for name, x in _changed(handed, before).items()}
    changed |= {f"its output {name}": x for name, x in _changed(outputs, arrays).items()}
    detached = [name for name in handed if not outputs[name].requires_grad]
    return KernelCall(arrays | found, changed, before, detached, hardware_of(outputs, tensors))


def with_modified_inputs(checked: CheckedOutputs, names: list[str]) -> CheckedOutputs:
    """Fails the first output if the kernel changed these inputs, which its reference does not."""
    if not names:
        return checked
    first, output = next(iter(checked.items()))
    findings = [
        Finding("input_modified", f"The kernel changed {x}, which the reference does not.") for x in names
    ]
    report = prepend_findings(replace(output.report, modified_inputs=names), findings)
    return checked | {first: output._replace(report=report)}


def _with_warning(checked: CheckedOutputs, code: str, message: str) -> CheckedOutputs:
    first, output = next(iter(checked.items()))
    return checked | {first: output._replace(report=output.report.with_warning(code, message))}


def _named_frameworks(function: Any) -> set[str]:
    """Which of NumPy and PyTorch a function belongs to, or names in its own code."""
    if hasattr(function, "forward"):
        return {"torch"}
    function = getattr(function, "func", function)
    modules = [str(getattr(function, "__module__", ""))]
    if inspect.isfunction(function):
        used = inspect.getclosurevars(function)
        for value in (*used.nonlocals.values(), *used.globals.values()):
            modules.append(value.__name__ if inspect.ismodule(value) else type(value).__module__)
    return {name.partition(".")[0] for name in modules} & {"numpy", "torch"}


def _part_name(name: str, returned: Collection[str]) -> str:
    """An input that is updated in place gives its name to its part, unless an output has it."""
    plain = name.removeprefix(_AFTER)
    return f"{plain} (in place)" if plain != name and plain in returned else plain


def _require_same_names(actual: Collection[str], returned: Collection[str]) -> None:
    if set(actual) != set(returned):
        kernel, reference = (", ".join(names) or "nothing" for names in (actual, returned))
        raise MismatchError(f"the kernel gives {kernel}, but the reference gives {reference}", "actual")


def _copy(tensor: Any, array: Array | None = None, detach: bool = True) -> Any:
    """A copy with the same strides, since a kernel may be wrong only for those."""
    if is_torch(tensor):
        import torch

        source = tensor.detach() if detach else tensor
        if str(source.dtype) in ("torch.int4", "torch.uint4"):  # PyTorch cannot copy these
            return _copy(source.view(torch.uint8)).view(source.dtype)
        if 0 in source.stride() and source.numel():
            distinct = source[tuple(slice(1 if stride == 0 else None) for stride in source.stride())]
            return _copy(distinct, detach=detach).expand(source.shape)
        try:
            return source.new_empty_strided(source.shape, source.stride()).copy_(source)
        except RuntimeError:
            return source.clone()
    if isinstance(tensor, np.ndarray):
        return _copy_with_strides(tensor)
    # Other libraries' tensors are immutable, or have no common way to be copied.
    return tensor if hasattr(tensor, "__dlpack__") else np.array(array)


def _copy_with_strides(array: Array) -> Array:
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = np.zeros(high - low, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
    copy[...] = array
    return copy


def _arrays(outputs: Mapping[str, Any], arguments: Arguments) -> dict[str, Array]:
    return {
        name: or_on_host(lambda x: x.copy("K"), arguments.read(f"the kernel's {name}", x))
        for name, x in outputs.items()
    }


def _changed(tensors: Mapping[str, Any], originals: Tensors) -> dict[str, Array]:
    arrays = {name: as_array(x, isinstance(originals[name], OnDevice)) for name, x in tensors.items()}
    return {name: x for name, x in arrays.items() if not same_bits(x, originals[name])}


def _same_values(first: Array, second: Array) -> bool:
    return np.array_equal(widen(first), widen(second), equal_nan=True)
