"""Scores ulpwatch and other tools' rules on the outputs of correct and faulty compiled kernels."""

import argparse
import os

# On tensors this small, BLAS's other threads only spin. NumPy reads this as it loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import torch

from benchmarks import tables
from benchmarks.corpus import build
from benchmarks.judges import judge


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="changes inputs, shapes and fault positions")
    parser.add_argument(
        "--only",
        default="",
        metavar="SUBSTRING",
        help="keep the samples with this in their name, such as correct/, faulty/tail/ or /sum/float16",
    )
    parser.add_argument("--verbose", action="store_true", help="list each mistake and each dropped fault")
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed must not be negative")
    # PyTorch's order of summation depends on its thread count.
    torch.set_num_threads(1)
    corpus = build(options.seed, options.only)
    if not (corpus.faulty or corpus.correct or corpus.dropped):
        parser.error(f"no sample has {options.only!r} in its name")
    faulty, correct = list(map(judge, corpus.faulty)), list(map(judge, corpus.correct))
    sections = [
        f"Seed {options.seed}: {len(faulty)} faulty and {len(correct)} correct outputs, model-labelled. "
        f"Faults dropped because they changed no value: {len(corpus.dropped)}.",
        tables.headline(faulty, correct),
        tables.by_rule(faulty, correct),
        tables.by_cause(faulty),
    ]
    if options.verbose:
        dropped = [f"- dropped: `{name}`" for name in corpus.dropped]
        sections.append("\n".join([*tables.mistakes(faulty, correct), *dropped]))
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()
