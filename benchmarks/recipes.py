"""For each op, the correct ways to compute it and the inputs that it ordinarily gets."""

from typing import NamedTuple

from benchmarks.problems import DTYPES, LENGTHS, Data

TORCH = "torch"
ORDERS = ("sequential", "pairwise", "blocked", "lanes", "split", "fma")

_CONSTANT = Data("constant")
_PLAIN = (Data("normal"), Data("uniform"), Data("positive"), Data("normal", 0.02), Data("student_t"))
_LINEAR = (*_PLAIN, _CONSTANT, Data("normal", 8), Data("offset", 2), Data("lognormal"))
_NORMED = (*_LINEAR, Data("normal", 300), Data("offset", 50))
_LOGITS = (*_PLAIN, _CONSTANT, Data("normal", 5), Data("offset", 40), Data("lognormal"))
_SCORES = (*_PLAIN, _CONSTANT, Data("normal", 2), Data("offset"), Data("lognormal", 0.3))
_EXPONENTS = (*_PLAIN[:4], Data("uniform", 10), Data("negative", 20), Data("offset", 5))


class Recipe(NamedTuple):
    methods: tuple[str, ...]
    data: tuple[Data, ...]
    lengths: tuple[int, ...] = LENGTHS
    draws: int = 2
    dtypes: tuple[str, ...] = tuple(DTYPES)


_ROWS = (64, 100, 256, 515)

RECIPES = {
    "matmul": Recipe(ORDERS, _LINEAR),
    "sum": Recipe(ORDERS[:-1], _LINEAR),
    "softmax": Recipe(("sequential", "pairwise", "lanes", "online", "exp2"), _LOGITS),
    "rms_norm": Recipe(("sequential", "blocked", "fma", "round_then_weight"), _NORMED),
    "layer_norm": Recipe(("sequential", "split", "fma", "welford"), _NORMED),
    "attention": Recipe(("sequential", "blocked", "flash", "flash_rounded"), _SCORES),
    "gelu": Recipe(("direct", "rearranged"), _LINEAR, _ROWS),
    "exp": Recipe(("direct", "polynomial"), _EXPONENTS, _ROWS, draws=1),
    "add": Recipe(("direct",), _LINEAR, _ROWS, draws=1),
    "mul": Recipe(("direct",), _LINEAR, _ROWS, draws=1),
    "pad_reflect_1d": Recipe(("direct",), _PLAIN, _ROWS, dtypes=("float32",)),
}

# Rounding errors correlate in a long running sum of such inputs, so every seed has these.
HARD_SUMS = [
    (op, "sequential", data)
    for op in ("matmul", "sum", "rms_norm", "layer_norm")
    for data in (_CONSTANT, Data("lognormal"))
] + [("softmax", "sequential", Data("student_t")), ("attention", "flash", _CONSTANT)]
