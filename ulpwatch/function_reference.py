"""A user's function as a reference: what a check asks of one, and the answers from this process."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from ulpwatch.error_model.precision import Arithmetic, Precision
from ulpwatch.error_model.spread import Spread
from ulpwatch.ops.base import sanitise_noise
from ulpwatch.tensors.dtypes import DTYPES, Array, Shape, Tensors, dtype_of, format_of, is_integer
from ulpwatch.tensors.layout import folded_shape
from ulpwatch.tracing.estimate import Estimate
from ulpwatch.tracing.function import TracedFunction

if TYPE_CHECKING:
    from ulpwatch.diagnose.failure import Elements
    from ulpwatch.diagnose.hypothesis import Hypothesis
    from ulpwatch.diagnose.mutations import MutationSearch

# The buffer in which a reference's own process answers.
ANSWER = "answer:"


class Estimates(NamedTuple):
    outputs: dict[str, Estimate]
    # Whether the function compares floats, so that more samples may find more ties.
    has_choices: bool
    has_sums: bool
    # Where the tolerance is only a rough one, if anywhere.
    caveat: str


class FunctionReference(Protocol):
    def estimate(self, actuals: Tensors, precision: Precision, samples: int) -> Estimates:
        """With no samples, the noise is zero. Raises UnmodelledError."""

    def explain(self, name: str, elements: "Elements") -> "Hypothesis | None":
        """The change to the function that reproduces these elements of the output `name`."""


class LocalReference:
    """`upstream` names the inputs that are upstream gradients."""

    def __init__(self, function: TracedFunction, upstream: Collection[str]) -> None:
        self._function, self._upstream = function, upstream

    def shape_of(self, name: str) -> Shape:
        return tuple(self._function.outputs[name].shape)

    def estimate(self, actuals: Tensors, precision: Precision, samples: int) -> Estimates:
        function = self._function
        function.require_reproducible()
        floats = [dtype_of(x) for x in actuals.values() if not is_integer(x.dtype)]
        narrowest = min(floats, key=lambda dtype: format_of(dtype).bits, default=DTYPES["int64"])
        dtypes = [dtype_of(x) for x in function.inputs.values()]
        arithmetic = Arithmetic.derive(precision, dtypes, narrowest)
        outputs = function.estimate(actuals, arithmetic, samples)
        return Estimates(outputs, function.has_choices, function.has_sums, function.caveat if samples else "")

    def explain(self, name: str, elements: "Elements") -> "Hypothesis | None":
        return self._search.likeliest(name, elements)

    @cached_property
    def _search(self) -> "MutationSearch":
        # Imported here, so that a passing check does not pay for it.
        from ulpwatch.diagnose.mutations import MutationSearch

        return MutationSearch(self._function, self._upstream)


def blank_estimate_arrays(shape: Shape) -> dict[str, Array]:
    """Room for `estimate_arrays` of an output with this shape."""
    rows, columns = folded_shape(shape)
    shapes = {"usual_size": (), "bias": (2,), "rms": (1,), "row": (rows,), "column": (columns,)}
    return {
        key: np.zeros(x) for key, x in (shapes | dict.fromkeys(("noise", "ties", "deviation"), shape)).items()
    }


def estimate_arrays(estimate: Estimate) -> dict[str, Array]:
    """All of an estimate but its expected values, to be passed between processes."""
    arrays = {
        "noise": estimate.noise,
        "ties": estimate.tie_noise,
        "usual_size": np.asarray(estimate.usual_size),
    }
    return arrays | (
        {"deviation": estimate.spread.deviation, **estimate.spread.limits} if estimate.spread else {}
    )


def estimate_of(expected: Array, arrays: Tensors, has_spread: bool) -> Estimate:
    """The inverse of `estimate_arrays`."""
    limits = {key: arrays[key] for key in ("bias", "rms", "row", "column")}
    spread = Spread(arrays["deviation"], limits) if has_spread else None
    return Estimate(
        expected, sanitise_noise(arrays["noise"]), arrays["ties"], spread, float(arrays["usual_size"])
    )
