"""Runs a reference that the user wrote, like a kernel, in a process of its own.

There is no error model for such code, so `auto` measures its noise by running it again: in a narrower
precision, and on slightly perturbed inputs. docs/explanation/tolerance.md gives the method.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ulpwatch.cases.plan import CasePlan
from ulpwatch.cases.schema import Kernel
from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.execution.buffers import Buffers, make_buffers
from ulpwatch.execution.kernels.replies import Log
from ulpwatch.execution.kernels.runner import KernelRunner, Trace
from ulpwatch.guards import fence
from ulpwatch.inputs.generators import seeded_stream
from ulpwatch.plan import Operand
from ulpwatch.reference import Reference
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, Tensors, is_complex, is_integer, widen
from ulpwatch.tensors.layout import Layout, TensorType
from ulpwatch.tensors.rounding import round_to

# Runs the reference with its floats in the named dtype.
Run = Callable[[Tensors, str], Tensors]
# The relative perturbation. It is far below float32's rounding, so it rarely crosses a discontinuity, and far
# above float64's.
_PERTURBATION = 2.0**-36
_PERTURBED_RUNS = 8
# A response this many times the output's size is a discontinuity, as in floor(), and is ignored.
_DISCONTINUITY = 2.0**20
# A sequential sum's error is about 0.3 * sqrt(terms) * u * response. The margin above that covers the
# sampling noise of so few runs.
_MARGIN = 3
_NEIGHBOURS = 32


def run_own_reference(
    plan: CasePlan, reference: Kernel, inputs: Tensors, runner: KernelRunner, trace: Trace
) -> dict[str, Reference]:
    """Each output's expected values and, for `auto`, its measured noise."""
    wide = plan.case.reference_dtype or ("float64" if reference.backend == "python" else None)
    expected = _run(plan, reference, runner, trace.log, inputs, wide)
    aux_tensors = {
        name: dict.fromkeys(("noise", "response"), np.zeros(values.shape))
        for name, values in expected.items()
    }
    dtypes = [tensor.dtype for tensor in inputs.values()]
    arithmetic = {
        name: Arithmetic.derive(plan.case.precision, dtypes, target.operand.type.dtype)
        for name, target in plan.outputs.items()
        if any(rule.name == "auto" for rule in target.rules) and not is_integer(target.operand.type.dtype)
    }
    if arithmetic:
        aux_tensors |= _calibrate(partial(_run, plan, reference, runner, Log()), inputs, expected, arithmetic)
    return {name: Reference(expected[name], x.rules, aux_tensors[name]) for name, x in plan.outputs.items()}


def _run(
    plan: CasePlan, reference: Kernel, runner: KernelRunner, log: Log, inputs: Tensors, wide: str | None
) -> Tensors:
    """Runs the reference once. Whatever goes wrong is reported as the reference's fault, not the kernel's."""
    with np.errstate(all="ignore"):
        buffers = make_buffers(_widened_plan(plan, reference, wide), inputs)
    watched = [name for name in plan.outputs if _can_detect_unwritten(plan, name, buffers)]
    for name in watched:
        buffers[name].tensor[...] = fence(buffers[name].flat.dtype)[0, ...]
    host = runner.host(reference.given(), plan.dtype.name, is_reference=True)
    try:
        host.launch(buffers, plan.calls["reference"], plan.case.timeout_s, Trace(log))
    except UnsupportedError as error:
        raise NoVerdictError("reference", f"the reference is unsupported: {error}") from None
    except NoVerdictError as error:
        if error.kind == "infrastructure":
            raise
        raise NoVerdictError("reference", f"in the reference ({error.kind}): {error.message}") from None
    for name, buffer in buffers.items():
        if any(zone.errors for zone in buffer.examine().values()):
            host.replace_process()
            raise NoVerdictError("reference", f"the reference wrote outside {name}")
    for name in watched:
        if unwritten := np.count_nonzero(buffers[name].holds(fence(buffers[name].flat.dtype))):
            raise NoVerdictError(
                "reference", f"the reference left {unwritten:,} elements of {name} unwritten"
            )
    return {name: buffers[name].tensor for name in plan.outputs}


def _can_detect_unwritten(plan: CasePlan, name: str, buffers: Buffers) -> bool:
    """Whether the fence value can mark unwritten elements. In a narrow dtype it could be a real result."""
    dtype = buffers[name].flat.dtype
    in_place = any(buffers[name] is buffers[source] for source in plan.inputs)
    return not in_place and dtype.itemsize >= (4 if is_integer(dtype) else 2)


def _widened_plan(plan: CasePlan, reference: Kernel, wide: str | None) -> CasePlan:
    """The plan with its tensors widened to `wide`. A Python reference also gets row-major tensors."""
    is_python = reference.backend == "python"

    def retyped(operand: Operand, is_output: bool) -> Operand:
        dtype: DType = operand.type.dtype
        if wide and is_complex(dtype):
            dtype = DTYPES["complex128" if wide == "float64" else "complex64"]
        elif wide and (not is_integer(dtype) or (is_python and is_output and dtype.itemsize < 8)):
            dtype = DTYPES[wide]
        layout = Layout.row_major(operand.type.shape) if is_python else operand.layout
        return Operand(TensorType(dtype, operand.type.shape), layout)

    outputs = {
        name: replace(
            target, operand=retyped(target.operand, True), alias=None if is_python else target.alias
        )
        for name, target in plan.outputs.items()
    }
    return replace(plan, inputs={name: retyped(x, False) for name, x in plan.inputs.items()}, outputs=outputs)


def _calibrate(
    run: Run, inputs: Tensors, expected: Tensors, arithmetic: Mapping[str, Arithmetic]
) -> dict[str, dict[str, Array]]:
    """Measures `noise` and `response` for each floating-point output, which `arithmetic` names."""
    wide = {name: x if is_integer(x.dtype) else widen(x) for name, x in inputs.items()}
    working = next(
        dtype for dtype, form in FORMATS.items() if form == next(iter(arithmetic.values())).accumulator
    )
    narrow: Tensors = expected
    # A reference may accept only float64. Its response to the perturbations is then the only measure.
    with contextlib.suppress(NoVerdictError):
        narrow = run(inputs, working.name)
    with np.errstate(all="ignore"):
        responses, terms = _responses(run, wide, expected), _terms(run, wide, expected)
        return {
            name: {
                "noise": _noise(
                    expected[name], widen(narrow[name]), responses[name], terms[name], rules, working
                ),
                "response": responses[name],
            }
            for name, rules in arithmetic.items()
        }


def _responses(run: Run, wide: Tensors, expected: Tensors) -> dict[str, Array]:
    """The condition of each output: how far it moves per unit of random relative change in the inputs."""
    stream = seeded_stream("calibration", "")
    squares = {name: np.zeros(reference.shape) for name, reference in expected.items()}
    scales = {name: _largest(reference) or 1.0 for name, reference in expected.items()}
    for _ in range(_PERTURBED_RUNS):
        perturbed = {
            name: x
            if is_integer(x.dtype)
            else np.asarray(x * (1 + _PERTURBATION * stream.standard_normal(x.shape)))
            for name, x in wide.items()
        }
        for name, moved in run(perturbed, "float64").items():
            response = np.abs(moved - expected[name]) / scales[name] / _PERTURBATION
            squares[name] += np.where(response < _DISCONTINUITY, response, 0.0) ** 2
    return {name: np.sqrt(total / _PERTURBED_RUNS) * scales[name] for name, total in squares.items()}


def _terms(run: Run, wide: Tensors, expected: Tensors) -> dict[str, float]:
    """Estimates the length of each output's sums, from how many outputs one input element affects."""
    terms = dict.fromkeys(expected, 1.0)
    for name, x in wide.items():
        if is_integer(x.dtype) or not x.size:
            continue
        changed = x.copy()
        changed.flat[x.size // 2] = changed.flat[x.size // 2] * 1.001 + 0.001
        for output, moved in run({**wide, name: changed}, "float64").items():
            reached = int(np.count_nonzero(np.abs(moved - expected[output]) > 0))
            terms[output] = max(terms[output], max(reached, 1) * x.size / max(moved.size, 1))
    return terms


def _noise(
    expected: Array, narrow: Array, response: Array, terms: float, arithmetic: Arithmetic, working: DType
) -> Array:
    if np.array_equal(narrow, expected, equal_nan=True) and np.array_equal(
        narrow, round_to(narrow, working), equal_nan=True
    ):
        # The reference rounded nothing, as in data movement, so the kernel may not either.
        return np.zeros(expected.shape)
    size = np.abs(expected)
    propagated = _MARGIN * math.sqrt(terms) * arithmetic.u * (response + size)
    observed = np.abs(narrow - expected)
    plausible = np.where(observed < 2**10 * arithmetic.u * _largest(expected), observed, 0.0)
    noise = (
        propagated
        + _worst_among_similar(plausible, expected)
        + arithmetic.intermediate_error(size)
        + arithmetic.underflow
    )
    return np.where(np.isfinite(noise), noise, 0.0)


def _worst_among_similar(errors: Array, expected: Array) -> Array:
    """The worst error among elements of nearly the same value: one element's own may be small by luck."""
    order = np.argsort(expected.real, axis=None)
    worst = np.maximum.reduceat(errors.ravel()[order], np.arange(0, order.size, _NEIGHBOURS))
    pooled = np.empty(order.size)
    pooled[order] = np.repeat(worst, _NEIGHBOURS)[: order.size]
    return pooled.reshape(expected.shape)


def _largest(values: Array) -> float:
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0.0))
