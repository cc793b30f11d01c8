"""The options of the benchmarks that score verdicts on a corpus of kernels."""

import argparse

import torch


def corpus_parser(name: str, description: str | None, example: str) -> argparse.ArgumentParser:
    """`example` is a part of some samples' names."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--seed", type=int, default=0, help="changes inputs, shapes and fault positions")
    parser.add_argument(
        "--only",
        default="",
        metavar="SUBSTRING",
        help=f"keep the samples with this in their name, such as correct/, faulty/ or {example}",
    )
    parser.add_argument("--verbose", action="store_true", help="list each mistake with its first finding")
    return parser


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Reads the options, and makes PyTorch's results repeatable."""
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed must not be negative")
    # PyTorch's order of summation depends on its thread count.
    torch.set_num_threads(1)
    return options
