"""Judges PyTorch's ops on their OpInfo samples, each with itself as the reference."""

import argparse
import copy
import multiprocessing
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ulpwatch
from benchmarks.markdown import table
from ulpwatch.execution.check import without_diagnosis

DTYPES = ("float32", "bfloat16")
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# What these add to a tensor is uninitialised too.
RESIZING = {"resize_", "resize_as_"}
SECONDS_PER_SAMPLE = 20

Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Outcome:
    """`enlarged` is the status of the output times 1.25, where that was tried."""

    op: str
    dtype: str
    status: str
    reason: str = ""
    enlarged: str = ""

    @property
    def judged(self) -> bool:
        return self.status in ("passed", "failed")


def _prepare() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def _as_function(op, sample) -> tuple[Callable[..., Outputs], dict[str, Tensor]]:
    """The op as a function of the sample's tensors, and those tensors by name."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(**tensors):
        filled = [tensors.get(f"x{index}", leaf) for index, leaf in enumerate(leaves)]
        first, args, kwargs = tree_unflatten(filled, structure)
        outputs = [x for x in tree_leaves(op(first, *args, **kwargs)) if x is not None]
        # A few ops, such as `item` and `equal`, return a Python number.
        return tuple(x if isinstance(x, Tensor) else torch.tensor(x) for x in outputs)

    return function, {f"x{index}": x for index, x in enumerate(leaves) if isinstance(x, Tensor)}


def _samples(op, dtype: str, count: int) -> Iterator[tuple[Callable, dict[str, Tensor], Outputs]]:
    if op.name in UNINITIALISED:
        return
    torch.manual_seed(0)
    for sample in list(islice(op.sample_inputs("cpu", getattr(torch, dtype)), count)):
        function, tensors = _as_function(op, sample)
        if not any(x.is_floating_point() for x in tensors.values()):
            continue
        try:
            # Some ops write to an input. Unlike a clone, this keeps the storage that `as_strided` reads.
            outputs = function(**copy.deepcopy(tensors))
        except Exception:
            continue
        if any(x.layout != torch.strided for x in (*tensors.values(), *outputs)):
            continue
        if op.name in RESIZING and outputs[0].numel() > sample.input.numel():
            continue
        if any(x.numel() for x in outputs):
            yield function, tensors, outputs


def _verify(function: Callable, tensors: dict[str, Tensor], outputs: Outputs) -> tuple[str, str]:
    """ulpwatch's status, or `raised`, and the reason if it is not `passed`."""

    def unwrap(values):
        return values if len(values) > 1 else values[0]

    try:
        report = ulpwatch.verify(
            lambda **inputs: unwrap(function(**inputs)), copy.deepcopy(tensors), unwrap(outputs)
        )
    except Exception as error:
        return "raised", repr(error)
    return report.status, "" if report.status == "passed" else str(report)


def _enlarged(outputs: Outputs) -> Outputs | None:
    """The outputs, with the first that is a finite, non-zero float made a quarter too large."""
    for index, x in enumerate(outputs):
        if x.is_floating_point() and x.isfinite().all() and x.any():
            return (*outputs[:index], x * 1.25, *outputs[index + 1 :])
    return None


def judge(index: int, dtype: str, count: int) -> list[Outcome]:
    """The outcomes of the first `count` samples of `op_db[index]`."""
    op, outcomes = op_db[index], []
    for function, tensors, outputs in _samples(op, dtype, count):
        status, reason = _verify(function, tensors, outputs)
        wrong = _enlarged(outputs) if status == "passed" else None
        with without_diagnosis():
            enlarged, reason = _verify(function, tensors, wrong) if wrong else ("", reason)
        outcomes.append(Outcome(op.full_name, dtype, status, reason, enlarged))
    return outcomes


def _start_worker():
    pool = multiprocessing.get_context("spawn").Pool(1, _prepare)
    # So that its imports do not count against the first op's time.
    pool.apply(_prepare)
    return pool


def _judge_all(jobs: list[tuple[int, str]], count: int) -> Iterator[Outcome]:
    """Runs the jobs in another process, which is replaced if an op hangs or crashes it."""
    pool, limit = _start_worker(), SECONDS_PER_SAMPLE * count
    try:
        for index, dtype in jobs:
            try:
                yield from pool.apply_async(judge, (index, dtype, count)).get(limit)
            except multiprocessing.TimeoutError:
                pool.terminate()
                pool = _start_worker()
                for _ in _samples(op_db[index], dtype, count):
                    yield Outcome(op_db[index].full_name, dtype, "lost", f"no answer in {limit} s")
    finally:
        pool.terminate()


def _share(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.1%})" if flags else "0 of 0"


def _row(label: str, outcomes: list[Outcome]) -> list[object]:
    return [
        label,
        len({x.op for x in outcomes}),
        _share([x.judged for x in outcomes]),
        _share([x.status == "failed" for x in outcomes if x.judged]),
        _share([x.enlarged == "failed" for x in outcomes if x.enlarged]),
    ]


def _mistakes(outcomes: list[Outcome]) -> Iterator[str]:
    kinds = {
        "unjudged": [x for x in outcomes if not x.judged],
        "rejected": [x for x in outcomes if x.status == "failed"],
        "missed": [x for x in outcomes if x.enlarged not in ("", "failed")],
    }
    for kind, mistakes in kinds.items():
        first = {(x.op, x.dtype): x for x in reversed(mistakes)}
        for (op, dtype), count in Counter((x.op, x.dtype) for x in mistakes).items():
            x = first[op, dtype]
            reason = " ".join(x.reason.split())[:300]
            yield f"- {kind}: `{op}` {dtype}, {count} samples, {x.enlarged or x.status}. {reason}".rstrip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.functions.opinfo", description=__doc__)
    parser.add_argument("--only", metavar="OP", help="one op, such as sum or nn.functional.gelu")
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="for each op and dtype")
    parser.add_argument("--verbose", action="store_true", help="list the ops unjudged, rejected or missed")
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.samples < 1:
        parser.error("--samples must be positive")
    _prepare()
    jobs = [
        (index, dtype)
        for index, op in enumerate(op_db)
        for dtype in DTYPES
        if options.only in (None, op.name, op.full_name) and op.supports_dtype(getattr(torch, dtype), "cpu")
    ]
    if not jobs:
        parser.error(f"no op named {options.only!r} runs in {' or '.join(DTYPES)} on the CPU")
    outcomes = list(_judge_all(jobs, options.samples))
    rows = [_row(dtype, [x for x in outcomes if x.dtype == dtype]) for dtype in DTYPES]
    header = ["dtype", "ops", "samples judged", "rejected, of those", "a quarter too large fails"]
    sections = [
        f"PyTorch {torch.__version__}: the first {options.samples} samples of each op.",
        table(header, [*rows, _row("both", outcomes)]),
    ]
    if options.verbose:
        sections.append("\n".join(_mistakes(outcomes)))
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()
