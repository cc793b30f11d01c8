"""Prints one table of verdicts, and exits with 1 if any is a surprise."""

import argparse
import os
import shutil
import sys
import time

import torch

from benchmarks.gpu.judge import Outcome, outcomes
from benchmarks.gpu.row import Machine, Row
from benchmarks.markdown import table

HEADER = ("what", "where it ran", "declared", "verdict", "allowance used", "expected")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose names contain this")
    parser.add_argument("--small", action="store_true", help="use small tensors, to test this script")
    parser.add_argument("--cpu", action="store_true", help="run the stand-ins even if there is a GPU")
    parser.add_argument(
        "--seconds", type=float, default=540, help="give up on the rows that are left by then"
    )
    options, started = parser.parse_args(), time.monotonic()
    machine = Machine.find(options.small, options.cpu)
    if not (machine.is_gpu or options.cpu) and shutil.which("nvidia-smi"):
        parser.error(
            f"NVIDIA's driver is installed, but PyTorch {torch.__version__} finds no GPU. "
            "It must be a CUDA build that the driver supports. --cpu runs the stand-ins."
        )
    # Triton reads this as it loads.
    os.environ["TRITON_INTERPRET"] = "0" if machine.is_gpu else "1"
    from benchmarks.gpu import cuda_examples, libraries, placement, triton_rows

    rows = [
        row
        for each in (cuda_examples, libraries, triton_rows, placement)
        for row in each.ROWS
        if options.only in row.what
    ]
    if not rows:
        parser.error(f"no row's name contains {options.only!r}")
    results = []
    for row, outcome in zip(rows, outcomes(machine, rows, started + options.seconds), strict=True):
        results.append((row, outcome))
        # At once, so that a run that is cut short has still said what it found.
        detail = "" if outcome.is_expected(row) else f". {outcome.detail}"
        progress = f"{len(results)}/{len(rows)} at {time.monotonic() - started:.0f} s"
        print(f"{progress}, {row.what}: {outcome.verdict}{detail}", file=sys.stderr)

    print(table(HEADER, (_cells(machine, *result) for result in results)))
    surprises = [(row, outcome) for row, outcome in results if not outcome.is_expected(row)]
    for row, outcome in surprises:
        print(f"\nSurprise: {row.what} ({row.rule}): {outcome.verdict}. {outcome.detail}")
    place = f"{machine.name} (sm_{machine.architecture})" if machine.is_gpu else "stand-ins, and no GPU"
    sizes = " Tensors were smaller than the names say." * machine.small
    took = f"{time.monotonic() - started:.0f} s on {place}"
    not_run = sum(outcome.verdict == "not run" for _, outcome in results)
    counts = f"{len(surprises)} surprises in {len(rows)} rows, {not_run} not run"
    print(f"\n{counts}, in {took}. PyTorch {torch.__version__}.{sizes}")
    return 1 if surprises else 0


def _cells(machine: Machine, row: Row, outcome: Outcome) -> tuple[str, ...]:
    place = machine.name if machine.is_gpu else f"stand-in: {row.stand_in}"
    declared = row.precision | ({} if row.rule == "auto" else {"rule": row.rule})
    return (
        f"{'FAULT: ' * row.is_fault}{row.what}",
        outcome.detail if outcome.verdict == "not run" else place,
        ", ".join(f"{key}={value}" for key, value in declared.items()),
        outcome.verdict,
        "" if outcome.used is None else f"{outcome.used:.2f}",
        "" if outcome.verdict == "not run" else "yes" if outcome.is_expected(row) else "NO",
    )


if __name__ == "__main__":
    sys.exit(main())
