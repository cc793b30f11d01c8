"""Builds the samples, and decides without any verdict of ulpwatch's which faults count."""

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.functions import activations, attention, indexing, losses, norms, recurrences
from benchmarks.functions.kernel import COMMON_BACKWARD_BUGS, COMMON_FORWARD_BUGS, launcher
from benchmarks.functions.problem import Draw, Problem
from ulpwatch.kernel_calls import upstream_gradient

PROBLEMS = tuple(
    problem
    for module in (norms, activations, losses, attention, indexing, recurrences)
    for problem in module.PROBLEMS
)
DTYPES = ("float32", "float16", "bfloat16")
# For each problem, dtype and direction. All of them everywhere would outnumber the problems' own bugs.
COMMON_BUGS_DRAWN = 2

# Outputs and gradients, under the names that a report gives its parts.
Parts = dict[str, Tensor]


@dataclass(frozen=True)
class Sample:
    """One kernel on one problem's data.

    Attributes:
        name: Such as `faulty/formula/eps_ten_times/llama_rms_norm/float16/forward`.
        cause: The injected cause, or nothing for a correct kernel.
        close: Whether `torch.testing.assert_close` accepts every part against the eager run.
        within_twice: Whether no part's largest error is over twice the eager run's.
    """

    name: str
    problem: Problem
    kernel: Callable
    data: dict[str, Tensor]
    backward: bool
    cause: str
    close: bool
    within_twice: bool

    def inputs(self) -> dict[str, Tensor]:
        """A fresh copy, since some kernels write to theirs."""
        return _copy(self.data, self.problem.gradients if self.backward else ())


@dataclass
class Corpus:
    """`dropped` names the faults whose error is under twice the worst correct kernel's."""

    correct: list[Sample] = field(default_factory=list)
    faulty: list[Sample] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Candidate:
    label: str
    kernel: Callable
    backward: bool
    cause: str = ""


class _Float64(TorchFunctionMode):
    """Turns a reference's casts into casts to float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})


def _copy(data: dict[str, Tensor], gradients: tuple[str, ...]) -> dict[str, Tensor]:
    return {name: x.clone().requires_grad_(name in gradients) for name, x in data.items()}


def _cast(data: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in data.items()}


def _named(result: Tensor | tuple | dict) -> Parts:
    if isinstance(result, tuple):
        return {str(index): x for index, x in enumerate(result)}
    return result if isinstance(result, dict) else {"out": result}


def _upstream(outputs: Parts) -> Parts:
    """The gradients that ulpwatch will use, so that a fault is measured on the data it is judged on."""
    arrays = {
        name: upstream_gradient(name, tuple(x.shape), str(x.dtype).removeprefix("torch."))
        for name, x in outputs.items()
        if x.is_floating_point()
    }
    return {name: torch.from_numpy(np.array(array, np.float64)) for name, array in arrays.items()}


def _run(function: Callable, problem: Problem, data: dict[str, Tensor], upstream: Parts) -> Parts:
    inputs = _copy(data, problem.gradients if upstream else ())
    parts = _named(function(**inputs, **problem.params))
    if upstream:
        gradients = torch.autograd.grad(
            [parts[name] for name in upstream],
            [inputs[name] for name in problem.gradients],
            [x.to(parts[name].dtype) for name, x in upstream.items()],
        )
        parts = parts | {f"grad_{name}": x for name, x in zip(problem.gradients, gradients, strict=True)}
    return {name: x.detach() for name, x in parts.items()}


def _errors(parts: Parts, exact: Parts) -> dict[tuple[str, str], float]:
    errors = {}
    for name, x in parts.items():
        error = (x.double() - exact[name]).abs().nan_to_num(math.inf, math.inf)
        errors[name, "largest"] = float(error.max())
        errors[name, "rms"] = float(error.square().mean().sqrt())
    return errors


def _close(parts: Parts, eager: Parts) -> bool:
    try:
        torch.testing.assert_close(parts, {name: eager[name] for name in parts})
    except AssertionError:
        return False
    return True


def _compiled(reference: Callable) -> Callable:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    # With symbolic sizes and constant params, inductor's cache on disk serves other seeds too.
    dynamo.specialize_float = dynamo.specialize_int = True
    # Past the limit, the eager function would silently stand in for the compiled one.
    dynamo.recompile_limit, dynamo.fail_on_recompile_limit_hit = 64, True
    # A donated buffer forbids a second backward pass through the same graph.
    functorch.donated_buffer = False
    inductor.compile_threads = 1
    return torch.compile(reference, dynamic=True, fullgraph=True)


def _correct(problem: Problem, names: tuple[str, ...], dtype: str, compiled: bool) -> dict[str, Callable]:
    kernels = {"eager": problem.reference, "fused": launcher(problem.fused, names)}
    if problem.triton and find_spec("triton"):
        module = importlib.import_module("benchmarks.functions.triton_kernels")
        if getattr(torch, dtype) in module.DTYPES:
            kernels["triton"] = launcher(getattr(module, problem.triton), names)
    if compiled:
        kernels["compiled"] = _compiled(problem.reference)
    return kernels


def _candidates(
    problem: Problem, correct: dict[str, Callable], names: tuple[str, ...], draw: Draw
) -> Iterator[_Candidate]:
    directions = [(False, problem.fused.forward_bugs, COMMON_FORWARD_BUGS)]
    if problem.gradients:
        directions.append((True, problem.fused.backward_bugs, COMMON_BACKWARD_BUGS))
    for backward, own, common in directions:
        for name, kernel in correct.items():
            # The backward sample judges the outputs too, and a forward one would be compiled again.
            if name != "compiled" or backward or not problem.gradients:
                yield _Candidate(f"correct/{name}", kernel, backward)
        drawn = {bug: common[bug] for bug in draw.some(list(common), COMMON_BUGS_DRAWN)}
        for bug, cause in (own | drawn).items():
            yield _Candidate(f"faulty/{cause}/{bug}", launcher(problem.fused, names, bug), backward, cause)


def _add(corpus: Corpus, problem: Problem, dtype: str, seed: int, only: str, compiled: bool) -> None:
    draw = Draw(seed, f"{problem.name}/{dtype}")
    data = _cast(problem.inputs(draw), getattr(torch, dtype))
    correct = _correct(problem, tuple(data), dtype, compiled)
    candidates = {
        f"{x.label}/{problem.name}/{dtype}/{'backward' if x.backward else 'forward'}": x
        for x in _candidates(problem, correct, tuple(data), draw)
    }
    candidates = {name: candidate for name, candidate in candidates.items() if only in name}
    if not candidates:
        return
    upstream = _upstream(_run(problem.reference, problem, data, {})) if problem.gradients else {}
    with _Float64():
        exact = _run(problem.reference, problem, _cast(data, torch.float64), upstream)
    runs = {name: _run(kernel, problem, data, upstream) for name, kernel in correct.items()}
    baselines = {name: _errors(parts, exact) for name, parts in runs.items()}
    worst = {key: max(errors[key] for errors in baselines.values()) for key in baselines["eager"]}
    for name, candidate in candidates.items():
        parts = _run(candidate.kernel, problem, data, upstream if candidate.backward else {})
        errors = _errors(parts, exact)
        if candidate.cause == "strides":
            # A scalar has no strides to ignore.
            counts = any(x.ndim for x in upstream.values())
        else:
            counts = candidate.cause in ("", "input_modified") or any(
                error > 0 and error >= 2 * worst[key] for key, error in errors.items()
            )
        if not counts:
            corpus.dropped.append(name)
            continue
        close = _close(parts, runs["eager"])
        twice = all(errors[part, "largest"] <= 2 * baselines["eager"][part, "largest"] for part in parts)
        sample = Sample(
            name, problem, candidate.kernel, data, candidate.backward, candidate.cause, close, twice
        )
        (corpus.faulty if candidate.cause else corpus.correct).append(sample)


def build(seed: int, only: str = "", compiled: bool = True) -> Corpus:
    """The samples that have `only` in their names.

    Args:
        seed: Changes the shapes, scales and values, and which common bugs each problem gets.
        only: A subset has the same data and the same counted faults as the whole.
        compiled: Whether torch.compile is among the correct kernels. It needs a C++ compiler, and minutes
            until inductor's cache is filled. Without it, or without Triton, a few more faults may count.
    """
    corpus = Corpus()
    for problem in PROBLEMS:
        for dtype in DTYPES:
            _add(corpus, problem, dtype, seed, only, compiled)
    return corpus
