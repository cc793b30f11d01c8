"""Answers, inside a reference's own process, what `execution.own_reference` asks of a traced function.

A request's arrays, and those of its answer, are buffers with a colon in their names. The rest of the answer
is JSON, in the buffer `ANSWER`.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ulpwatch.backends.arrays import input_names, store, view
from ulpwatch.backends.base import Call
from ulpwatch.diagnose.failure import Elements
from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import NoVerdictError
from ulpwatch.function_reference import ANSWER, LocalReference, estimate_arrays
from ulpwatch.jsonable import Json
from ulpwatch.kernel_calls import gradient_name, with_backward
from ulpwatch.rules.auto import Auto
from ulpwatch.tracing.function import TracedFunction
from ulpwatch.tracing.steps import UnmodelledError

# Calls the user's function with a call's tensors, and returns its outputs by name.
Outputs = Callable[[Call, dict[str, Any]], Mapping[str, Any]]


class TracingServer:
    """Keeps the function that it traced last, since one check makes several requests."""

    def __init__(self, outputs: Outputs, framework: str, source: Callable[..., Any]) -> None:
        self._outputs, self._framework, self._source = outputs, framework, source
        self._latest: tuple[str, LocalReference] | None = None

    def answer(self, call: Call, request: Json) -> None:
        try:
            if self._latest is None or self._latest[0] != request["check"]:
                self._latest = None
                self._latest = request["check"], self._traced(call)
            reference = self._latest[1]
            answer = (_explain if "explain" in request else _estimate)(reference, call, request)
        except UnmodelledError as error:
            answer = {"unmodelled": str(error)[:2000]}
        encoded = np.frombuffer(json.dumps(answer).encode(), np.uint8)
        view(call, ANSWER)[: encoded.size] = encoded

    def _traced(self, call: Call) -> LocalReference:
        own = call._replace(buffers={name: x for name, x in call.buffers.items() if ":" not in name})
        backward = call.backward or {"of": [], "outputs": []}
        forward = own.without_gradients()
        filled = [name for name in forward.outputs if name in inspect.signature(self._source).parameters]
        names = [*input_names(own), *filled]
        inputs = {name: view(own, name).copy() for name in names}

        def function(tensors: dict[str, Any]) -> Mapping[str, Any]:
            return self._outputs(forward, tensors)

        whole = with_backward(function, backward["of"], backward["outputs"]) if call.backward else function
        traced = TracedFunction(whole, inputs, self._framework, backward["of"], self._source)
        return LocalReference(traced, [gradient_name(name) for name in backward["outputs"]])


def _estimate(reference: LocalReference, call: Call, request: Json) -> Json:
    actuals = {name: view(call, f"actual:{name}") for name in request["outputs"]}
    for name, actual in actuals.items():
        if (shape := reference.shape_of(name)) != actual.shape:
            message = f"it returned the shape {list(shape)}, but the output {name!r} has {list(actual.shape)}"
            raise NoVerdictError("crash", message)
    estimates = reference.estimate(actuals, Precision.parse(request["precision"]), request["samples"])
    for name, estimate in estimates.outputs.items():
        store(call, name, estimate.expected, "the reference returned")
        for key, values in estimate_arrays(estimate).items():
            view(call, f"{key}:{name}")[...] = values
    return {
        "has_choices": estimates.has_choices,
        "has_sums": estimates.has_sums,
        "caveat": estimates.caveat[:2000],
        "with_spread": [number for number, x in enumerate(estimates.outputs.values()) if x.spread],
    }


def _explain(reference: LocalReference, call: Call, request: Json) -> Json:
    numbers, actual, expected, noise = (
        view(call, f"{x}:") for x in ("numbers", "actual", "expected", "noise")
    )
    rules = [Auto()] if request["has_rejected"] else []
    elements = Elements(numbers, actual, expected, {"noise": noise}, rules, request["gross_error"])
    with np.errstate(all="ignore"):
        found = reference.explain(request["explain"], elements)
    if found is None:
        return {}
    view(call, "prediction:")[...] = found.prediction
    # A suite's source has lost its file's name.
    clause = found.clause.replace(" of kernel.py", " of the reference")
    return {"cause": found.cause, "clause": clause, "cost": found.cost}
