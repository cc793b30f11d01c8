"""A large product's allowance, made in pieces, is that of the whole."""

import numpy as np
import pytest

from ulpwatch.error_model import products
from ulpwatch.error_model.precision import Precision
from ulpwatch.ops import bind_op, parse_op
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import EvaluatedOp
from ulpwatch.tensors import parallel
from ulpwatch.tensors.layout import TensorType

DATA = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "constant": lambda random, shape: np.full(shape, 0.1),
    "heavy": lambda random, shape: random.lognormal(0, 3, shape).clip(0, 6e4),
    "nan": lambda random, shape: np.where(random.random(shape) < 0.002, np.nan, 1.5),
}


def aux_tensors_of(inputs, precision):
    types = {name: TensorType.of(x) for name, x in inputs.items()}
    bound_op = bind_op(parse_op("matmul", {}), types, Precision.parse(precision))
    wide, dtype = bound_op.widened(inputs), inputs["a"].dtype
    with np.errstate(all="ignore"):
        return Auto().bind(EvaluatedOp(bound_op, wide, bound_op.reference(wide, dtype), dtype))[1]


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    "shapes", [((37, 90), (90, 41)), ((3, 1, 9, 70), (2, 70, 11)), ((70,), (70, 250))], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", {"inputs": "tf32"}), ("float16", {}), ("complex64", {})]
)
def test_pieces_change_no_allowance(monkeypatch, data, shapes, dtype, precision):
    random = np.random.default_rng(0)
    inputs = {name: DATA[data](random, shape).astype(dtype) for name, shape in zip("ab", shapes, strict=True)}
    whole = aux_tensors_of(inputs, precision)
    monkeypatch.setattr(parallel, "SPLIT_FROM_ELEMENTS", 1)
    monkeypatch.setattr(parallel, "PIECE_ELEMENTS", 100)
    monkeypatch.setattr(products, "_STRIP_ROWS", 8)
    split = aux_tensors_of(inputs, precision)
    assert split.keys() == whole.keys()
    for name, aux in whole.items():
        # BLAS may add in another order for a strip.
        slack = 1e-5 * np.nan_to_num(whole["noise"] + whole["reserve"])
        assert np.isclose(split[name], aux, 1e-5, slack, equal_nan=True).all(), name
