"""Scores the drift test, beside a z-score, on histories simulated from real float32 rounding errors."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, pstdev

import numpy as np

import ulpwatch
from benchmarks.markdown import table
from ulpwatch_server.history.drift import WINDOW, Observation, find_drift

Detector = Callable[[Sequence[Observation], Observation], object]
# Takes a generator for the inputs and one for the order of summation; gives actual and expected.
Kernel = Callable[[np.random.Generator, np.random.Generator], tuple[np.ndarray, np.ndarray]]

COMMITS = 30
FACTORS = (2, 4, 10)
POOL = 300


def _matmul(data: np.random.Generator, order: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    a, b = data.standard_normal((2, 64, 128), np.float32)
    terms = order.permutation(128)
    return a[:, terms] @ b[:, terms].T, a.astype(float) @ b.T.astype(float)


def _sums(rows: int, distribution: str = "standard_normal") -> Kernel:
    def kernel(data: np.random.Generator, order: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        x = getattr(data, distribution)(size=(rows, 512)).astype(np.float32)
        return x[:, order.permutation(512)].cumsum(-1)[:, -1], x.sum(-1, dtype=float)

    return kernel


def _softmax(data: np.random.Generator, order: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = 4 * data.standard_normal((8, 256), np.float32)
    single, double = (np.exp(v - v.max(-1, keepdims=True)) for v in (x, x.astype(float)))
    return single / single[:, order.permutation(256)].cumsum(-1)[:, -1:], double / double.sum(-1)[:, None]


KERNELS = {
    "matmul, 4,096 outputs": _matmul,
    "sum of lognormals, 256 outputs": _sums(256, "lognormal"),
    "peaked softmax, 2,048 outputs": _softmax,
    "sum, 16 outputs": _sums(16),
    "sum, 1 output": _sums(1),
}
# Whether the inputs, and the order of summation, differ from commit to commit.
KINDS = {"seeded": (False, False), "varying inputs": (True, False), "varying order": (False, True)}


def observe(kernel: Kernel, data_seed: int, order_seed: int) -> Observation:
    tensors = kernel(np.random.default_rng(data_seed), np.random.default_rng(order_seed))
    stats = ulpwatch.compare(*tensors, [{"rule": "none"}]).to_dict()["stats"]
    return Observation(stats["max_abs"], stats["rmse"], stats["count"], str(data_seed))


def simulate(kernel: Kernel, kind: str, count: int, rng: np.random.Generator) -> Iterator[list[Observation]]:
    """Histories with no drift, each drawn from a pool of real outputs."""
    fixed = rng.integers(2**32, size=2)
    seeds = np.where(KINDS[kind], rng.integers(2**32, size=(POOL, 2)), fixed)
    pool = [observe(kernel, *pair) for pair in seeds.tolist()]
    for _ in range(count):
        yield [pool[number] for number in rng.choice(POOL, COMMITS, replace=False)]


def z_score(earlier: Sequence[Observation], current: Observation) -> bool:
    """Three standard deviations above the mean. With no variance there is no score."""
    errors = [each.rmse or 0 for each in earlier[-WINDOW:]]
    spread = pstdev(errors)
    return spread > 0 and (current.rmse or 0) > fmean(errors) + 3 * spread


def false_alarms(detector: Detector, histories: Sequence[list[Observation]]) -> float:
    """The share of commits that raise a false alarm, counting a history's first commits too."""
    return fmean(bool(detector(each[:at], each[at])) for each in histories for at in range(1, COMMITS))


def detected(detector: Detector, histories: Sequence[list[Observation]], factor: float) -> float:
    """The share of drifts reported at the commit that causes them, which is a history's third or later."""

    def grown(seen: Observation) -> Observation:
        return seen._replace(max_abs=factor * (seen.max_abs or 0), rmse=factor * (seen.rmse or 0))

    return fmean(bool(detector(each[:at], grown(each[at]))) for each in histories for at in range(2, COMMITS))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drift", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--histories", type=int, default=200, help="for each kernel and kind")
    options = parser.parse_args()
    rng, rows = np.random.default_rng(options.seed), []
    for kind in KINDS:
        for name, kernel in KERNELS.items():
            histories = list(simulate(kernel, kind, options.histories, rng))
            found = [f"{detected(find_drift, histories, factor):.0%}" for factor in FACTORS]
            alarms = [f"{false_alarms(detector, histories):.2%}" for detector in (find_drift, z_score)]
            rows.append((kind, name, alarms[0], *found, alarms[1], f"{detected(z_score, histories, 2):.0%}"))
    factors = [f"{factor}x found" for factor in FACTORS]
    print(table(["series", "kernel", "false alarms", *factors, "z: false alarms", "z: 2x found"], rows))


if __name__ == "__main__":
    main()
