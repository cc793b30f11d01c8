"""Runs the kernels to make the corpus. Samples are never chosen by their verdicts."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from benchmarks.compiled import run_c
from benchmarks.faults import FAULTS, Fault
from benchmarks.problems import DTYPES, LENGTHS, Array, Data, Problem, Random, draw_problem
from benchmarks.pytorch import run_torch
from benchmarks.recipes import HARD_SUMS, RECIPES, TORCH

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    name: str
    problem: Problem
    method: str
    actual: Array
    cause: str | None = None


@dataclass(frozen=True)
class Corpus:
    correct: list[Sample]
    faulty: list[Sample]
    dropped: list[str]
    """The faults that changed no value of the output."""


@dataclass(frozen=True)
class _Plan:
    """A sample that has not been computed yet, so that one left out costs nothing."""

    name: str
    rng: Random
    op: str
    dtype: str
    method: str
    data: Data
    length: int


def stream(seed: int, *key: object) -> Random:
    """Each sample has its own stream, so it is the same whichever others are built."""
    return np.random.default_rng([seed, zlib.crc32(repr(key).encode())])


def pick(rng: Random, choices: Sequence[T]) -> T:
    return choices[rng.integers(len(choices))]


def _plan(label: str, rng: Random, op: str, dtype: str, method: str, data: Data, length: int) -> _Plan:
    return _Plan(f"{label}/{op}/{dtype}/{method}/{data}/n={length}", rng, op, dtype, method, data, length)


def _correct_plans(seed: int) -> Iterator[_Plan]:
    for op, recipe in RECIPES.items():
        # Dealt in turn rather than drawn, so that every length and distribution occurs.
        deck = stream(seed, op)
        lengths = itertools.cycle(deck.permutation(recipe.lengths).tolist())
        inputs = itertools.cycle([recipe.data[index] for index in deck.permutation(len(recipe.data))])
        for key in itertools.product(recipe.dtypes, (*recipe.methods, TORCH), range(recipe.draws)):
            dtype, method, _ = key
            yield _plan("correct", stream(seed, op, key), op, dtype, method, next(inputs), next(lengths))
    for (op, method, data), dtype in itertools.product(HARD_SUMS, DTYPES):
        rng = stream(seed, op, data, dtype)
        yield _plan("correct/long", rng, op, dtype, method, data, pick(rng, LENGTHS[-3:]))


def _faulty_plan(seed: int, cause: str, fault: Fault, dtype: str) -> _Plan:
    rng, recipe = stream(seed, fault, dtype), RECIPES[fault.op]
    # On constant inputs the causes cannot be told apart: a missing term is also a constant factor.
    data = fault.data or pick(rng, [data for data in recipe.data if data.distribution != "constant"])
    method = fault.method or pick(rng, recipe.methods)
    length = pick(rng, fault.lengths or recipe.lengths)
    return _plan(f"faulty/{cause}/{fault.bug}", rng, fault.op, dtype, method, data, length)


def _faulty_plans(seed: int) -> Iterator[tuple[_Plan, str, Fault]]:
    for cause, faults in FAULTS.items():
        for fault in faults:
            for dtype in fault.dtypes:
                yield _faulty_plan(seed, cause, fault, dtype), cause, fault


def _correct_sample(plan: _Plan) -> Sample:
    problem = draw_problem(plan.rng, plan.op, plan.dtype, plan.data, plan.length, {})
    actual = run_torch(problem) if plan.method == TORCH else run_c(problem, plan.method)
    return Sample(plan.name, problem, plan.method, actual)


def _faulty_sample(plan: _Plan, cause: str, fault: Fault) -> Sample | None:
    problem = draw_problem(plan.rng, plan.op, plan.dtype, plan.data, plan.length, fault.params)
    actual = run_c(problem, plan.method, fault.bug, position=int(plan.rng.integers(2**30)))
    if np.array_equal(actual.astype(np.float32), run_c(problem, plan.method).astype(np.float32)):
        return None
    return Sample(plan.name, problem, plan.method, actual, cause)


def build(seed: int, only: str = "") -> Corpus:
    """The samples whose names contain `only`."""
    corpus = Corpus([_correct_sample(plan) for plan in _correct_plans(seed) if only in plan.name], [], [])
    for plan, cause, fault in _faulty_plans(seed):
        if only not in plan.name:
            continue
        if sample := _faulty_sample(plan, cause, fault):
            corpus.faulty.append(sample)
        else:
            corpus.dropped.append(plan.name)
    return corpus
