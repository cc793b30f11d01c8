"""A function with its inputs: its float64 outputs, and how far a correct kernel may be from them."""

import inspect
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ulpwatch.error_model.precision import Arithmetic
from ulpwatch.tensors.arrays import asarray, is_working_on_device
from ulpwatch.tensors.dtypes import Array, Tensors, dtype_of, is_integer, part_dtype, widen
from ulpwatch.tensors.parallel import PIECE_ELEMENTS
from ulpwatch.tracing import numpy_tensors
from ulpwatch.tracing.estimate import FIRST_SAMPLES, Estimate, Mark, Sampled, Sampler, relative_reach
from ulpwatch.tracing.noise import CHOICES, SUMS, Baseline, NoisyRun
from ulpwatch.tracing.products import Products
from ulpwatch.tracing.steps import FLOAT64, Kind, Line, Run, Site, Step, UnmodelledError, Value, Visit
from ulpwatch.tracing.ties import Ranking

# Takes a framework's tensors by name, and returns others by name.
Function = Callable[[dict[str, Any]], Mapping[str, Any]]
_RANKINGS = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue", "median")
_RANDOM_CALL = re.compile(r"[\w.]*\b(?:random|rng)\b[\w.]*(?:\(\)\.\w+)?")
# What one step costs beside its elements, in elements.
_STEP_OVERHEAD = 100_000
# The exact run's products may take this many bytes, or twice those of the inputs in float64.
_PRODUCT_BYTES = 2**26


class _ExactRun(Run):
    """Notes what later runs need to know of the function. It takes what it can from `earlier` products."""

    def __init__(self, room: int = 0, earlier: Products | None = None) -> None:
        super().__init__()
        self.products, self._earlier = Products(room), earlier
        self.choices: dict[Visit, list[Any]] = {}
        # The axis and the indices of each choice that ranks values.
        self.rankings: dict[Visit, tuple[int | None, Array]] = {}
        self.opaque_steps: dict[str, None] = {}
        self.untraced: list[int] = []
        self.random: list[tuple[str, bytes]] = []
        self.escaped = self.has_sums = False
        self.work = 0
        self._visits: Counter[Site] = Counter()

    def results(self, step: Step) -> list[Array]:
        visit = step.site, self._visits[step.site]
        if step.kind in CHOICES:
            self.choices[visit] = [x.data if x.is_constant else x.data.copy() for x in step.operands]
        known = self._earlier.recall(visit, step, step.arguments) if self._earlier else None
        results = super().results(step) if known is None else [known.copy("K")]
        if step.kind is Kind.MATMUL:
            self.products.remember(visit, step, results[0])
        if step.kind is Kind.ORDER and step.name in _RANKINGS:
            self.rankings[visit] = next(iter(step.axes), None), results[-1].copy()
        self._visits[step.site] += 1
        if step.kind is Kind.OPAQUE and not all(is_integer(x.dtype) for x in results):
            self.opaque_steps[step.name.strip("_")] = None
        self.has_sums |= step.kind in SUMS
        size = max(np.size(x) for x in (0, *step.arguments, *results))
        length = step.arguments[0].shape[-1] if step.kind is Kind.MATMUL and results[0].size else 0
        self.work += _STEP_OVERHEAD + size + (results[0].size * length // 32 if length else 0)
        return results

    def note_untraced(self, tensor: Array | None) -> None:
        self.escaped |= tensor is None
        if tensor is not None:
            self.untraced.append(zlib.crc32(tensor.tobytes()))

    def note_random(self, name: str, state: bytes) -> None:
        self.random.append((name, state))


class _Outputs(Mapping[str, Array]):
    """The exact outputs. One that only repeats an input, such as a weight, takes no memory of its own."""

    def __init__(self, values: Mapping[str, Value], inputs: Tensors) -> None:
        self._repeated = {name: _repeated_input(x, inputs) for name, x in values.items()}
        self._own = {name: x.data for name, x in values.items() if self._repeated[name] is None}

    def __getitem__(self, name: str) -> Array:
        repeated = self._repeated[name]
        return asarray(self._own[name] if repeated is None else Value.of_input(repeated).data)

    def __iter__(self) -> Iterator[str]:
        return iter(self._repeated)

    def __len__(self) -> int:
        return len(self._repeated)


class TracedFunction:
    """Calls the function once, exactly. Whatever it raises is passed on.

    `framework` is "torch", "numpy", or "numpy64" for arrays whose `dtype` is float64. The inputs named in
    `requires_grad` start as leaves of autograd. `source` is the user's own callable, for messages. A kernel
    may have had the inputs named in `inexact` before they were rounded.
    """

    def __init__(
        self,
        function: Function,
        inputs: Tensors,
        framework: str,
        requires_grad: Collection[str] = (),
        source: object = None,
        inexact: Collection[str] = (),
    ) -> None:
        self.inputs, self._inexact = inputs, inexact
        self._function, self._framework, self._requires_grad = function, framework, requires_grad
        self._source, self._unchanged = source, dict[str, Value]()
        room = max(_PRODUCT_BYTES, 16 * sum(x.size for x in inputs.values()))
        self._exact, self._is_reproducible, self.refusal = _ExactRun(room), False, ""
        self.outputs = _Outputs(self.evaluate(self._exact), inputs)

    def evaluate(self, run: Run, inputs: Tensors | None = None) -> dict[str, Value]:
        if self._framework != "torch" and is_working_on_device():
            raise NotImplementedError("NumPy code on a device")
        inputs = inputs or self.inputs
        wide = {name: self._widened(name, x) for name, x in inputs.items()}
        values = {name: run.enter(replace(x)) for name, x in wide.items()}
        with np.errstate(all="ignore"):
            if self._framework != "torch":
                return numpy_tensors.evaluate(self._function, values, run, self._framework == "numpy")
            from ulpwatch.tracing import torch_tensors

            outputs = torch_tensors.evaluate(self._function, values, run, self._requires_grad)
        if run is not self._exact:
            unchanged = (
                name for name, x in values.items() if not x.is_written and inputs[name] is self.inputs[name]
            )
            self._unchanged |= {name: wide[name] for name in unchanged}
        return outputs

    def _widened(self, name: str, tensor: Array) -> Value:
        """Converting a large weight can take longer than using it, so a run passes its copy on."""
        kept = self._unchanged.pop(name, None) if tensor is self.inputs[name] else None
        return kept or Value.of_input(tensor, name in self._inexact)

    @property
    def work(self) -> int:
        """The cost of one run, as a number of element-wise operations."""
        return self._exact.work

    @property
    def has_sums(self) -> bool:
        return self._exact.has_sums

    @property
    def has_choices(self) -> bool:
        return any(np.result_type(x).kind == "f" for xs in self._exact.choices.values() for x in xs)

    @cached_property
    def is_followed(self) -> bool:
        """False if some values were computed from the inputs out of the tracer's sight."""
        if self._exact.escaped or not self._exact.untraced:
            return not self._exact.escaped
        probe = _ExactRun()
        self.try_to_evaluate(probe, self._rescaled_inputs(0.99))
        return probe.untraced == self._exact.untraced

    @property
    def caveat(self) -> str:
        """Says where the tolerance is only a rough one, if anywhere."""
        if not self.is_followed:
            return (
                "Some of the reference computes outside its tensors, as a loop over elements or another "
                "library does. It is treated as one opaque step, so its tolerance is looser."
            )
        names = ", ".join(self._exact.opaque_steps)
        return names and f"The tolerance is looser for {names}: there is no model of its inner steps."

    def require_reproducible(self) -> None:
        """Raises UnmodelledError unless a second call gives the same outputs."""
        if self._is_reproducible:
            return
        again = _ExactRun(earlier=self._exact.products)
        outputs = self.evaluate(again)
        for (name, state), (_, other) in zip(self._exact.random, again.random, strict=False):
            if state != other:
                raise _not_reproducible(name)
        for name, first in self.outputs.items():
            if name not in outputs or not _nearly_equal(first, outputs[name].data):
                raise _not_reproducible(_random_call(self._source))
        self._is_reproducible = True

    def estimate(self, actuals: Tensors, arithmetic: Arithmetic, samples: int) -> dict[str, Estimate]:
        """The estimate for each of these outputs. A kernel's values only choose between a tie's outcomes."""
        if not samples:
            return {
                name: Estimate(self.outputs[name], np.zeros(()), np.zeros(()), None, 0.0) for name in actuals
            }
        with np.errstate(all="ignore"):
            usual = self._sampling(actuals, arithmetic, samples, underflows=True)
            marks, sampled = usual.begin(), usual.finish()
            del usual
            estimates = {name: x.estimate for name, x in sampled.items()}
            # A kernel that loses a result to underflow is wrong, so such samples must excuse nothing.
            if damaged := {name: actuals[name] for name, x in sampled.items() if x.has_losses}:
                unbounded = self._sampling(damaged, arithmetic, samples, underflows=False)
                if names := [name for name, x in unbounded.begin().items() if x.may_mend(marks[name])]:
                    others = unbounded.finish()
                    estimates |= {name: sampled[name].mended(others[name].estimate) for name in names}
            return {name: self._finished(name, x) for name, x in estimates.items()}

    def _sampling(
        self, actuals: Tensors, arithmetic: Arithmetic, count: int, underflows: bool
    ) -> "_Sampling":
        longest = max((size for x in self.inputs.values() for size in x.shape), default=1)
        baseline = Baseline(self._exact.choices, not self.is_followed, longest, self._exact.products)
        return _Sampling(self, self._exact.rankings, baseline, actuals, arithmetic, count, underflows)

    def rounded(self, arithmetic: Arithmetic) -> dict[str, Array]:
        """The outputs of a kernel that rounds each step just as it is written."""
        run = NoisyRun(
            Baseline(self._exact.choices, False, 1, Products(0)), arithmetic, 0, follows_ties=False
        )
        return {name: value.data for name, value in self.evaluate(run).items()}

    def ignores(self, name: str, outputs: Collection[str]) -> bool:
        """Whether these outputs stay the same when the input `name` changes."""
        x = self.inputs[name]
        changed = self.try_to_evaluate(Run(), {**self.inputs, name: asarray(2 * np.abs(x) + 1, x.dtype)})
        return all(key in changed and _nearly_equal(self.outputs[key], changed[key].data) for key in outputs)

    def _finished(self, name: str, estimate: Estimate) -> Estimate:
        size = np.abs(widen(estimate.expected))
        if np.mean(size > 2 * estimate.noise) > 0.5 if size.size else True:
            return estimate
        usual = np.abs(widen(self._rescaled_outputs[name].data)) if name in self._rescaled_outputs else size
        # An output that is zero for all inputs holds only float64's own error, far below a kernel's.
        usual = np.maximum(usual.max(where=np.isfinite(usual), initial=0.0), 2.0**-10 * estimate.noise)
        return estimate._replace(usual_size=float(usual.max(where=np.isfinite(usual), initial=0.0)))

    @cached_property
    def _rescaled_outputs(self) -> dict[str, Value]:
        return self.try_to_evaluate(Run(), self._rescaled_inputs(0.0))

    def _rescaled_inputs(self, least: float) -> Tensors:
        """Each float times a random factor from `least` to 1."""
        stream = np.random.default_rng(0)
        return {
            name: x if is_integer(x.dtype) else asarray(widen(x) * stream.uniform(least, 1, x.shape))
            for name, x in self.inputs.items()
        }

    def try_to_evaluate(self, run: Run, inputs: Tensors | None = None) -> dict[str, Value]:
        """No outputs if the function refuses what this run makes of it."""
        try:
            return self.evaluate(run, inputs)
        except Exception as error:
            # A device's own refusal would be taken for the function's, which can loosen the tolerance.
            if isinstance(error, MemoryError) or is_working_on_device():
                raise
            self.refusal = f"{type(error).__name__}: {error}"
            return {}


class _Sampling:
    """One series of `count` noisy runs of a function."""

    def __init__(
        self,
        function: TracedFunction,
        ranked: Mapping[Visit, tuple[int | None, Array]],
        baseline: Baseline,
        actuals: Tensors,
        arithmetic: Arithmetic,
        count: int,
        underflows: bool,
    ) -> None:
        self._function, self._ranked, self._baseline = function, ranked, baseline
        self._arithmetic, self._count, self._underflows = arithmetic, count, underflows
        self._samplers = {name: Sampler(function.outputs[name], x, count) for name, x in actuals.items()}
        self._dtypes = {name: part_dtype(dtype_of(actual)) for name, actual in actuals.items()}
        self._met_a_tie = False

    def begin(self) -> dict[str, Mark]:
        for number in range(FIRST_SAMPLES):
            self._take(number, follows_ties=False)
        choices = [
            self._baseline.lost_an_argument,
            *(float(relative_reach(x).sum()) for x in self._rankings()),
        ]
        return {name: x.mark(choices) for name, x in self._samplers.items()}

    def finish(self) -> dict[str, Sampled]:
        for number in range(FIRST_SAMPLES, self._count):
            self._take(number, follows_ties=False)
        for number in range(self._count if self._met_a_tie else 0):
            self._take(number, follows_ties=True)
        rankings, lost_an_argument = self._rankings(), self._baseline.lost_an_argument
        flushed_terms = self._baseline.longest_axis if self._arithmetic.flush_to_zero else 1
        return {
            name: x.finish(rankings, lost_an_argument, flushed_terms) for name, x in self._samplers.items()
        }

    def _take(self, number: int, follows_ties: bool) -> None:
        """A sample's tensors are freed before the next one begins."""
        run = NoisyRun(self._baseline, self._arithmetic, number, follows_ties, self._underflows)
        # A tie may lead the function where it cannot go. That outcome is then not a correct one.
        values = self._function.try_to_evaluate(run)
        if not values and not follows_ties:
            raise UnmodelledError(
                f"The reference could not be run with rounding error: {self._function.refusal}"
            )
        values = {name: values[name] for name in self._samplers if name in values}
        for name, sampler in self._samplers.items():
            if follows_ties:
                sampler.add_with_ties(run.leave(values[name], self._dtypes[name]) if name in values else None)
            else:
                sampler.add(run.leave(values[name], self._dtypes[name]))
        self._met_a_tie |= run.met_a_tie

    def _rankings(self) -> list[Ranking]:
        choices, reach = self._baseline.choices, self._baseline.reach
        return [
            Ranking(choices[visit][0], reach.get((visit, 0), 0.0), *x) for visit, x in self._ranked.items()
        ]


def _repeated_input(value: Value, inputs: Tensors) -> Array | None:
    """The large input, if any, that has just these bits once it is widened."""
    if not value.raw or value.data.dtype != FLOAT64 or value.data.size < PIECE_ELEMENTS:
        return None
    for x in inputs.values():
        if x.shape != value.data.shape or x.dtype != value.nominal:
            continue
        # Nearly always the first few decide.
        pairs = (x.flat[:16], value.data.flat[:16]), (x, value.data)
        if all((widen(own).view(np.int64) == other.view(np.int64)).all() for own, other in pairs):
            return x
    return None


def _nearly_equal(first: Array, second: Array) -> bool:
    """Threads may add in another order each time."""
    if first.shape != second.shape or is_integer(first.dtype):
        return bool(np.array_equal(first, second))
    if (first == second).all():
        return True
    size = float(np.abs(first).max(where=np.isfinite(first), initial=0.0))
    return bool(np.allclose(first, second, rtol=0, atol=2.0**-40 * size, equal_nan=True))


def _not_reproducible(op: str) -> UnmodelledError:
    cause = f"{op} is not seeded" if op else "it keeps some state, or draws random numbers"
    return UnmodelledError(
        f"The reference gives other values at each call: {cause}. Pass random values, such as a dropout "
        "mask, as inputs."
    )


def _random_call(function: Any) -> str:
    """Looks in the source, since calls to NumPy's generators cannot be intercepted."""
    try:
        lines, first = inspect.getsourcelines(function)
    except (OSError, TypeError):
        return ".".join(x for x in getattr(getattr(function, "__code__", 0), "co_names", ()) if "rand" in x)
    for number, text in enumerate(lines, first):
        if found := _RANDOM_CALL.search(text):
            return f"{found[0]}, on {Line(inspect.getfile(function), number)},"
    return ""
