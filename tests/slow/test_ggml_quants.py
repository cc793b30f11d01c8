"""ggml's quantised weights and products, against ggml itself and the gguf package."""

import importlib.util

import numpy as np
import pytest

import ulpwatch
from benchmarks.real_ggml import Quantized, quantize, run_ggml
from tests.conftest import need
from tests.unit.diagnose.samples import normal
from tests.unit.tensors.samples import gguf_package
from ulpwatch.backends.ggml_k_quants import K_QUANTS, quantize_k
from ulpwatch.backends.ggml_quants import ACTIVATION_TYPES, split_operands


@pytest.fixture(autouse=True)
def gguf():
    need(importlib.util.find_spec("ggml"), "ggml is the peer in this test: .venv/bin/pip install ggml-python")
    return gguf_package()


def dequantized_by_ggml(weights):
    return run_ggml("get_rows", weights, np.arange(len(weights.blocks), dtype=np.int32))[0, 0]


@pytest.mark.parametrize("kind", K_QUANTS)
@pytest.mark.parametrize("offset", [0, 3, -3])
def test_k_quants_are_nearly_as_close_to_the_weights_as_ggmls_own(kind, offset):
    rows = (normal(8, 512) + offset) * np.repeat(np.exp(normal(8, 16) / 2), 32, 1)
    rows[0] = 0
    with np.errstate(all="ignore"):
        ours = Quantized(kind, quantize_k(rows, kind))
    errors = [np.linalg.norm(dequantized_by_ggml(x) - rows) for x in (ours, quantize(kind, rows))]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("kind", ACTIVATION_TYPES)
def test_a_gguf_file_loads_as_ggml_reads_it(gguf, tmp_path, kind):
    weights = quantize(kind, normal(3, 512))
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "test")
    writer.add_tensor("w", weights.blocks, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    np.testing.assert_allclose(ulpwatch.load(tmp_path / "model.gguf"), dequantized_by_ggml(weights), 0, 1e-6)


@pytest.mark.parametrize("kind", ACTIVATION_TYPES)
@pytest.mark.parametrize("offset", [0, 4])
def test_products_pass_and_planted_faults_fail(kind, offset):
    weights, activations = quantize(kind, normal(9, 1024)), normal(5, 1024, seed=1) + offset
    inputs = ulpwatch.ggml.mul_mat_inputs(weights.blocks, activations, kind)
    ulpwatch.assert_op("mul_mat", inputs, run_ggml("mul_mat", weights, activations)[0, 0])
    flipped, short = weights.blocks.copy(), activations.copy()
    flipped[4, 16] ^= 1
    short[:, -32:] = 0
    for wrong in ((Quantized(kind, flipped), activations), (weights, short), (weights, activations * 1.001)):
        assert not ulpwatch.verify("mul_mat", inputs, run_ggml("mul_mat", *wrong)[0, 0]).passed


@pytest.mark.parametrize("kind", ACTIVATION_TYPES)
def test_products_pass_where_offsets_cancel(kind):
    # An outlier makes its group's offset large, and the levels of the small weights beside it undo that.
    a, b = (
        x * np.where(normal(*x.shape, seed=1) > 2, 300, 1)
        for x in (-np.abs(normal(32, 256)), normal(16, 256))
    )
    blocks, activations = split_operands("mul_mat", {"a": np.float32(a), "b": np.float32(b)}, kind)
    output = run_ggml("mul_mat", Quantized(kind, blocks), activations)[0, 0]
    ulpwatch.assert_op("mul_mat", ulpwatch.ggml.mul_mat_inputs(blocks, activations, kind), output)


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
def test_the_backend_gives_ggml_no_tie_to_round(kind):
    ties = np.tile(np.float32([127, *np.arange(-15.5, 15)]), (1, 8))
    moved = split_operands("mul_mat", {"a": normal(2, 256), "b": ties}, kind)[1]
    assert np.array_equal(np.rint(moved), np.trunc(ties))
    assert np.array_equal(moved, ulpwatch.ggml.without_ties(ties, kind))
    assert np.abs(moved - ties).max() < 3e-4


@pytest.mark.parametrize(
    ("weights", "activations", "kind", "message"),
    [
        (np.zeros((2, 144), np.uint8), normal(1, 256), "q4_j", "unknown quantize"),
        (np.zeros((2, 144), np.uint8), normal(1, 256), "q5_k", r"weights: expected uint8 \[..., M, 176\]"),
        (normal(2, 144), normal(1, 256), "q4_k", "weights: expected uint8"),
        (np.zeros((2, 144), np.uint8), normal(1, 64), "q4_k", "a multiple of 256"),
        (np.zeros((2, 144), np.uint8), normal(1, 256) * np.inf, "q4_k", "NaN or infinity"),
    ],
)
def test_bad_operands_name_their_cause(weights, activations, kind, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        ulpwatch.ggml.mul_mat_inputs(weights, activations, kind)
