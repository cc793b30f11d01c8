"""Runs a reference that the user wrote, like a kernel, in a process of its own.

A Python function is traced there, by `backends.python_reference`, so that `auto` has a tolerance for it.
"""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, ValidationError

from ulpwatch.cases.plan import CasePlan
from ulpwatch.cases.schema import Kernel
from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.execution.buffers import make_buffers
from ulpwatch.execution.kernels.replies import Log, garbled_reply, storable
from ulpwatch.execution.kernels.runner import KernelRunner, Trace
from ulpwatch.function_reference import ANSWER, Estimates, blank_estimate_arrays, estimate_of
from ulpwatch.guards import GuardedBuffer, bit_patterns, fence
from ulpwatch.jsonable import Json
from ulpwatch.plan import Operand
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, Tensors, dtype_of, is_complex, is_integer
from ulpwatch.tensors.layout import Layout, TensorType
from ulpwatch.tracing.steps import UnmodelledError
from ulpwatch.validation import Finite

if TYPE_CHECKING:
    from ulpwatch.diagnose.failure import Elements
    from ulpwatch.diagnose.hypothesis import Hypothesis

_ANSWER_BYTES = 2**16


class _Answer(BaseModel):
    """What the reference's process says. It runs the user's code, so this is validated."""

    unmodelled: str = ""
    has_choices: bool = False
    has_sums: bool = False
    caveat: str = ""
    with_spread: list[int] = []
    cause: str = ""
    clause: str = ""
    cost: Finite = 0.0


class OwnReference:
    """A case's `reference`, on these inputs. If the case traces it, this is a `FunctionReference`."""

    def __init__(
        self, plan: CasePlan, kernel: Kernel, inputs: Tensors, runner: KernelRunner, log: Log
    ) -> None:
        self._plan, self._kernel, self._inputs, self._log = plan, kernel, inputs, log
        self._host = runner.host(kernel.given(), plan.dtype.name, is_reference=True)
        self._check, self._has_run = uuid.uuid4().hex, False

    def outputs(self) -> Tensors:
        """Runs it once, untraced."""
        case = self._plan.case
        wide = case.reference_dtype or ("float64" if self._kernel.backend == "python" else None)
        return self._launch(self._widened_plan(wide, wide), {}, None, list(self._plan.outputs))

    def estimate(self, actuals: Tensors, precision: Precision, samples: int) -> Estimates:
        if samples and not self._has_run:
            # One evaluation has the case's time limit, so that a function that hangs is soon found out.
            self.estimate(actuals, precision, 0)
        extra = {f"actual:{name}": actual for name, actual in actuals.items()}
        blanks = {name: blank_estimate_arrays(actual.shape) for name, actual in actuals.items()}
        extra |= {f"{key}:{name}": blank for name in actuals for key, blank in blanks[name].items()}
        request = {"outputs": list(actuals), "precision": precision.model_dump(), "samples": samples}
        answer, arrays = self._ask(request, extra, list(actuals))
        outputs = {
            name: estimate_of(
                arrays[name], {x: arrays[f"{x}:{name}"] for x in blanks[name]}, n in answer.with_spread
            )
            for n, name in enumerate(actuals)
        }
        return Estimates(outputs, answer.has_choices, answer.has_sums, storable(answer.caveat))

    def explain(self, name: str, elements: "Elements") -> "Hypothesis | None":
        from ulpwatch.diagnose.hypothesis import Hypothesis

        extra = {
            "numbers:": elements.numbers,
            "actual:": elements.raw_actual,
            "expected:": elements.expected,
            "noise:": elements.aux_tensors.get("noise", np.zeros(len(elements))),
            "prediction:": np.zeros(len(elements)),
        }
        gross_error = float(np.nan_to_num(elements.gross_error))
        request = {"explain": name, "has_rejected": bool(elements.rules), "gross_error": gross_error}
        try:
            answer, arrays = self._ask(request, extra, [])
        except (NoVerdictError, UnmodelledError) as error:
            self._log.add(f"The search for a cause in the reference ended in an error: {error}\n".encode())
            return None
        if (
            answer.cause not in ("formula", "missing_term", "scaled", "low_precision", "rounding")
            or not answer.clause
        ):
            return None
        return Hypothesis(answer.cause, storable(answer.clause[:1000]), arrays["prediction:"], answer.cost)

    def _ask(self, request: Json, extra: Tensors, outputs: list[str]) -> tuple[_Answer, Tensors]:
        # The inputs keep their dtypes, which say where the function rounds.
        plan = self._widened_plan(self._plan.case.reference_dtype, "float64")
        extra = {**extra, ANSWER: np.zeros(_ANSWER_BYTES, np.uint8)}
        arrays = self._launch(plan, extra, {"check": self._check, **request}, [])
        try:
            answer = _Answer.model_validate_json(arrays[ANSWER].tobytes().rstrip(b"\0"))
        except ValidationError:
            raise NoVerdictError("reference", garbled_reply().message) from None
        if answer.unmodelled:
            raise UnmodelledError(storable(answer.unmodelled).replace(" of kernel.py", " of the reference"))
        _require_written(arrays, outputs)
        return answer, arrays

    def _launch(self, plan: CasePlan, extra: Tensors, request: Json | None, outputs: list[str]) -> Tensors:
        """Whatever goes wrong is reported as the reference's fault, not the kernel's."""
        with np.errstate(all="ignore"):
            buffers = make_buffers(plan, self._inputs)
        own = [name for name, output in plan.outputs.items() if not output.alias]
        for name in own:
            buffers[name].tensor[...] = fence(buffers[name].flat.dtype)[0, ...]
        buffers |= {name: _buffer_of(values) for name, values in extra.items()}
        case, call = plan.case, {**plan.calls["reference"], "request": request}
        # It is called many times, so only what it prints the first time is kept.
        timeout_s, log = (case.judging_time_s, Log()) if self._has_run else (case.timeout_s, self._log)
        self._has_run = True
        try:
            self._host.launch(buffers, call, timeout_s, Trace(log))
        except UnsupportedError as error:
            raise NoVerdictError("reference", f"the reference is unsupported: {error}") from None
        except NoVerdictError as error:
            if error.kind == "infrastructure":
                raise
            raise NoVerdictError("reference", f"in the reference ({error.kind}): {error.message}") from None
        for name, buffer in buffers.items():
            if any(zone.errors for zone in buffer.examine().values()):
                self._host.replace_process()
                raise NoVerdictError("reference", f"the reference wrote outside {name}")
        arrays = {name: buffer.tensor for name, buffer in buffers.items() if name not in plan.inputs}
        _require_written(arrays, [name for name in outputs if name in own])
        return arrays

    def _widened_plan(self, inputs: str | None, outputs: str | None) -> CasePlan:
        """The plan with its floats in these dtypes. A Python reference also gets row-major tensors."""
        plan, is_python = self._plan, self._kernel.backend == "python"

        def retyped(operand: Operand, wide: str | None, is_output: bool) -> Operand:
            dtype: DType = operand.type.dtype
            if wide and is_complex(dtype):
                dtype = DTYPES["complex128" if wide == "float64" else "complex64"]
            elif wide and (not is_integer(dtype) or (is_python and is_output and dtype.itemsize < 8)):
                dtype = DTYPES[wide]
            layout = Layout.row_major(operand.type.shape) if is_python else operand.layout
            return Operand(TensorType(dtype, operand.type.shape), layout)

        return replace(
            plan,
            inputs={name: retyped(x, inputs, False) for name, x in plan.inputs.items()},
            outputs={
                name: replace(
                    x, operand=retyped(x.operand, outputs, True), alias=None if is_python else x.alias
                )
                for name, x in plan.outputs.items()
            },
        )


def _buffer_of(values: Array) -> GuardedBuffer:
    buffer = GuardedBuffer.surrounded(fence(dtype_of(values)), Layout.row_major(values.shape), None)
    buffer.tensor[...] = values
    return buffer


def _require_written(arrays: Mapping[str, Array], outputs: list[str]) -> None:
    for name in outputs:
        dtype = arrays[name].dtype
        # In a narrow dtype the fence value could be a real result.
        if dtype.itemsize >= (4 if is_integer(dtype) else 2):
            unwritten = np.count_nonzero(bit_patterns(arrays[name]) == bit_patterns(fence(dtype))[0])
            if unwritten:
                raise NoVerdictError(
                    "reference", f"the reference left {unwritten:,} elements of {name} unwritten"
                )
