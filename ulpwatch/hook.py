"""`CpuCompare`: ggml's check against the CPU, wrapped around a launch in the user's own program."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulpwatch.api import Checks, Comparison, Inputs, announce, parse_precision
from ulpwatch.diagnose.causes.buffers import with_buffer_findings
from ulpwatch.errors import InputError, within
from ulpwatch.execution.local_op import check_op, named_tensors
from ulpwatch.execution.placement import Options
from ulpwatch.guards import bit_patterns
from ulpwatch.jsonable import Json
from ulpwatch.ops import parse_op
from ulpwatch.report.model import Report
from ulpwatch.scan.listing import LogLength, element_log
from ulpwatch.scan.sampling import Selection
from ulpwatch.tensors.convert import as_array, as_torch
from ulpwatch.tensors.dtypes import Array, DType, is_integer
from ulpwatch.tensors.rounding import round_to
from ulpwatch.validation import Model, NonNegative

logger = logging.getLogger("ulpwatch")


class _Settings(Model):
    enabled: bool
    use_cpu_result: bool
    log_differences: bool
    tolerance: NonNegative
    max_log_elements: LogLength


@dataclass
class Launch:
    """What `CpuCompare.around` yields. `report` is set when the block ends, unless the check is disabled."""

    report: Report | None = None


class CpuCompare:
    """Checks kernel launches against the CPU reference.

    Args:
        enabled: Whether to check at all. It is off by default, so the calls can stay in a program.
        use_cpu_result: Overwrite each output with the reference, so that errors do not build up.
        log_differences: Log each verdict and its first elements to the logger "ulpwatch".
        tolerance: The relative tolerance of the default check.
        max_log_elements: How many elements to log.
    """

    def __init__(
        self,
        *,
        enabled: bool = False,
        use_cpu_result: bool = False,
        log_differences: bool = True,
        tolerance: float = 1e-5,
        max_log_elements: int = 10,
    ) -> None:
        self._settings = _Settings.parse({name: value for name, value in locals().items() if name != "self"})

    @contextmanager
    def around(
        self,
        op: str,
        inputs: Inputs,
        output: object,
        params: Mapping[str, Any] | None = None,
        precision: Mapping[str, Any] | None = None,
        checks: Checks | None = None,
    ) -> Iterator[Launch]:
        """Copies the inputs, lets the `with` block launch the kernel, and then judges `output`.

        The arguments are those of `verify`, but `output` is the tensor that the kernel will fill in. The
        default check is `ggml_relative` at `tolerance`. A mismatch raises nothing, so read the launch's
        `report`. It also fails if the kernel changed an input that does not share memory with the output.
        """
        launch, settings = Launch(), self._settings
        if not settings.enabled:
            yield launch
            return
        parsed, declared = parse_op(op, {} if params is None else params), parse_precision(precision)
        sources = named_tensors(inputs)
        if parsed.destination:
            sources = {**named_tensors({parsed.destination: output}), **sources}
        copies = {name: tensor.copy(order="K") for name, tensor in sources.items()}
        tensors = parsed.with_float4_axes(inputs, copies)
        yield launch
        if checks is None:
            checks = [_default_check(as_array(output).dtype, settings.tolerance)]
        options = Options(checks, Selection(), "cpu", declared)
        checked = check_op(parsed, tensors, {"out": output}, options).outputs["out"]
        report, actual, expected = checked[:3]
        assert expected is not None
        modified = [name for name, tensor in inputs.items() if _was_modified(tensor, copies[name], output)]
        launch.report = report = with_buffer_findings(replace(report, modified_inputs=modified))
        announce(Comparison(report, {"": checked}, tensors, checks, parsed, declared))
        level = logging.INFO if report.passed else logging.WARNING
        if settings.log_differences and logger.isEnabledFor(level):
            elements = element_log(report, actual, expected, copies, settings.max_log_elements)
            logger.log(level, "%s %s\n%s", parsed.name, report.status, elements)
        if settings.use_cpu_result:
            with within("output"):
                _overwrite(output, round_to(expected, actual.dtype))


def _default_check(dtype: DType, tolerance: float) -> Json:
    """`ggml_relative` works in float32, so float64 and integer outputs get its nearest equivalent."""
    if is_integer(dtype):
        return {"rule": "exact"}
    if dtype.itemsize > 4:
        return {"rule": "allclose", "rtol": tolerance, "atol": 1e-8 * tolerance, "equal_nan": True}
    return {"rule": "ggml_relative", "tolerance": tolerance}


def _was_modified(tensor: Any, before: Array, output: Any) -> bool:
    """Whether the kernel changed an input. One that shares memory with the output is allowed to change."""
    now = as_array(tensor)
    if np.array_equal(bit_patterns(now), bit_patterns(before)) or tensor is output:
        return False
    if hasattr(tensor, "untyped_storage") and hasattr(output, "untyped_storage"):
        return bool(tensor.untyped_storage().data_ptr() != output.untyped_storage().data_ptr())
    return not np.may_share_memory(now, as_array(output))


def _overwrite(output: Any, values: Array) -> None:
    if hasattr(output, "copy_"):
        output.detach().copy_(as_torch(values, like=output))
        return
    try:
        on_host = output.__dlpack_device__()[0] == 1
    except (AttributeError, BufferError):  # a list, or a sharded array
        on_host = False
    # `as_array` would copy an array that has spare bits set.
    target = output if isinstance(output, np.ndarray) or not on_host else as_array(output)
    if not on_host or not target.flags.writeable:
        raise InputError("use_cpu_result needs a PyTorch tensor, or a writable tensor in host memory")
    target[...] = values
