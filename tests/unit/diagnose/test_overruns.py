"""Sums with terms too many, and the faults whose errors look like theirs."""

import numpy as np
import pytest

from tests.unit.diagnose.samples import causes, normal, verified

A, B = normal(40, 320), normal(320, 36)
SHORT = {"a": A[:, :300].copy(), "b": B[:300].copy()}
RIGHT = SHORT["a"] @ SHORT["b"]


@pytest.mark.parametrize(("dtype", "count"), [(np.float16, 4)])
@pytest.mark.parametrize("held", [np.asarray, np.copy], ids=["views", "copies"])
def test_a_product_that_reads_past_its_operands(dtype, count, held):
    a, b = A.astype(dtype), B.astype(dtype)
    actual = a[:, : 300 + count].astype(np.float32) @ b[: 300 + count].astype(np.float32)
    a, b = held(a[:, :300]), held(b[:300])
    for op, inputs, output, params in [
        ("matmul", {"a": a, "b": b}, actual, {}),
        ("matmul", {"a": np.stack([a, a]), "b": b}, np.stack([actual, actual]), {}),
        ("mul_mat", {"a": b.T, "b": a}, actual, {}),
        ("gemm", {"a": a.T, "b": b}, 64 * actual, {"alpha": 64, "trans_a": True}),
    ]:
        [(cause, message)] = verified(op, inputs, output, dtype, params=params)
        assert (cause, f" {count} term" in message) == ("extra_term", True), message


def test_a_row_that_runs_into_the_next():
    memory = normal(31 * 50)
    x = memory[:1500].reshape(30, 50).copy()
    rows = memory[np.arange(30)[:, None] * 50 + np.arange(52)]
    for op, actual in [
        ("sum", rows.sum(1)),
        ("mean", rows.sum(1, keepdims=True) / 50),
        ("softmax", np.exp(x) / np.exp(rows).sum(1, keepdims=True)),
        ("rms_norm", x / np.sqrt((rows**2).sum(1, keepdims=True) / 50 + 1e-6)),
    ]:
        [(cause, message)] = verified(op, {"x": x}, actual)
        assert (cause, "reads 2 terms past the end of its 50" in message) == ("extra_term", True), message


def test_a_view_is_followed_into_its_array():
    assert causes(verified("sum", {"x": B[:300]}, B[:301].sum(0), params={"axis": 0})) == ["extra_term"]
    assert causes(verified("matmul", {"a": A[:, :300], "b": B[:300, 0]}, A @ B[:, 0])) == ["extra_term"]


def test_a_term_that_is_counted_twice():
    [(cause, message)] = verified("matmul", SHORT, RIGHT + np.outer(A[:, 299], B[299]))
    assert (cause, message.endswith("counts the last of 300 terms twice.")) == ("extra_term", True)


@pytest.mark.parametrize(
    "error",
    [
        pytest.param(normal(36) + 0 * RIGHT, id="a bias for each column"),
        pytest.param(normal(40, 1) + 0 * RIGHT, id="a bias for each row"),
        pytest.param(-A[:, [7, 100]] @ B[[7, 100]], id="two lost terms"),
        pytest.param(np.outer(A[:, 7], normal(36)), id="a stale row of b"),
        pytest.param(np.outer(A[:, 7], B[8] - B[7]), id="a term with the wrong partner"),
        pytest.param(np.outer(np.arange(40) == 3, normal(36)), id="one wrong row"),
        pytest.param(1e-3 * np.outer(normal(40), normal(36)), id="far smaller than a term"),
        pytest.param(normal(40, 36, seed=3), id="noise"),
    ],
)
def test_other_errors_of_low_rank_are_no_extra_term(error):
    assert causes(verified("matmul", SHORT, RIGHT + error)) in (["unknown"], ["tile"])
