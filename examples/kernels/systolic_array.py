"""Simulates a weight-stationary systolic array, which multiplies `--rows` values of K in each pass."""

import argparse

import numpy as np

parser = argparse.ArgumentParser()
for name in ("a", "b", "out"):
    parser.add_argument(name)
parser.add_argument("--rows", type=int, default=16)
parser.add_argument("--bug-skip-last-pass", action="store_true")
options = parser.parse_args()

a, b = np.load(options.a), np.load(options.b)
passes = len(b) // options.rows if options.bug_skip_last_pass else -(-len(b) // options.rows)
accumulators = np.zeros((len(a), b.shape[1]), np.float32)
for number in range(passes):
    partial_sums = np.zeros_like(accumulators)
    for k in range(number * options.rows, min((number + 1) * options.rows, len(b))):
        partial_sums += np.outer(a[:, k], b[k])
    accumulators += partial_sums
np.save(options.out, accumulators)
