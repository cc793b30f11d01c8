import importlib.util
import os

import numpy as np
import pytest

from tests.backends.examples import check_examples
from tests.conftest import need
from tests.kernels import run_all, run_one
from ulpwatch.backends import BACKENDS

# Spoils the first node of a graph, so that ggml's own kernel goes wrong. Its number of rows picks the fault.
SABOTAGE = """
import ggml

compute = ggml.ggml_backend_graph_compute

def spoiled(backend, graph):
    node = ggml.ggml_graph_node(graph, 0).contents
    source = node.src[0].contents
    rows, data = node.ne[1], node.data
    node.ne[1] += {2: 1, 3: -1}.get(rows, 0)
    source.ne[1] += node.ne[1] - rows
    node.data = {4: data + 4, 5: data - 4, 6: source.data, 7: source.data - node.nb[2]}.get(rows, data)
    status = compute(backend, graph)
    source.ne[1] -= node.ne[1] - rows
    node.ne[1], node.data = rows, data
    return status

ggml.ggml_backend_graph_compute = spoiled
"""


@pytest.fixture(scope="module", autouse=True)
def ggml():
    need(all(map(importlib.util.find_spec, ("ggml", "gguf"))), "these tests need ggml: pip install '.[ggml]'")


def case(op, keys=(), name="case", changes=(), **inputs):
    inputs = {role: given if isinstance(given, dict) else {"shape": given} for role, given in inputs.items()}
    return {
        "name": name,
        "op": op,
        "inputs": inputs,
        "kernel": {"backend": "ggml", **dict(keys)},
        **dict(changes),
    }


def test_the_examples_are_told_apart():
    environment = check_examples("ggml")["pad"]["environment"]
    assert environment["driver"].startswith("ggml ")
    assert environment["device"]


@pytest.mark.parametrize("keys", [{}, {"quantize": "Q8_0"}, {"quantize": "q4_0"}])
def test_products_of_mixed_types_batches_and_strides_pass(keys):
    half = {"shape": [64, 5], "dtype": "float16"}
    results = run_all(
        case("matmul", keys, "half weights", a=[3, 64], b=half),
        case(
            "matmul", keys, "half activations", {"dtype": "float32"}, a={**half, "shape": [3, 64]}, b=[64, 5]
        ),
        case("matmul", keys, "batches", a=[2, 3, 4, 64], b=[3, 64, 5]),
        case(
            "matmul",
            keys,
            "strides",
            {"output": {"row_pad": 2}},
            a={"shape": [3, 64], "strides": [1, 4]},
            b=[64, 5],
        ),
        case("mul_mat", keys, "shared batches", a=[2, 5, 64], b=[4, 3, 64]),
    )
    assert [result["error"] or result["status"] for result in results] == ["passed"] * 5


def test_each_way_of_rounding_activations_passes_even_at_ties():
    # Few significant bits make many exact ties.
    b = {"shape": [2, 64, 512], "dtype": "float16"}
    results = run_all(
        *(
            case("mul_mat", {"quantize": kind}, kind, {"dtype": "float32"}, a=[2, 5, 512], b=b)
            for kind in ("q5_1", "q4_k", "mxfp4")
        )
    )
    assert [result["error"] or result["status"] for result in results] == ["passed"] * 3


def test_rope_and_soft_max_pass():
    half = {"shape": [2, 5, 3, 16], "dtype": "float16"}
    ropes = {
        "normal": ({"n_dims": 8, "freq_scale": 0.5, "inverse": True}, [5]),
        "neox": ({"ext_factor": 1.0, "n_ctx_orig": 256, "freq_scale": 0.25}, [5]),
        "mrope": ({"sections": [2, 3, 2, 1]}, [20]),
        "imrope": ({"sections": [4, 2, 2], "inverse": True}, [3, 5]),
        "vision": ({"sections": [4, 4]}, [2, 5]),
    }
    results = run_all(
        *(
            case("rope", (), mode, {"params": {"mode": mode, **params}}, x=[5, 3, 16], positions=positions)
            for mode, (params, positions) in ropes.items()
        ),
        case("rope", (), "half", {"dtype": "float16"}, x=half, positions=[5]),
        case("soft_max", (), "plain", x=[9]),
        case(
            "soft_max",
            (),
            "sinks",
            {"params": {"scale": 0.5, "max_bias": 8.0}},
            x=[2, 5, 3, 16],
            mask=half,
            sinks=[5],
        ),
    )
    assert [result["error"] or result["status"] for result in results] == ["passed"] * 8


def test_the_reference_sees_weights_of_sixteen_levels():
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    seen = BACKENDS["ggml"].operands({"quantize": "q4_0"}, "matmul", {"a": a, "b": b})
    assert max(len(set(column)) for column in seen["b"].T.tolist()) <= 16
    assert 0 < np.abs(seen["a"] - a).max() < 0.02 < np.abs(seen["b"] - b).max() < 0.5


def test_what_ggml_cannot_do_is_declined():
    results = run_all(
        case("exp", name="op", x=[4]),
        case("softmax", name="dtype", changes={"dtype": "float64"}, x=[4]),
        case("softmax", name="axis", changes={"params": {"axis": 0}}, x=[4, 4]),
        case("softmax", name="rank", x=[1, 2, 1, 2, 4]),
        case("softmax", name="empty", x=[0, 4]),
        case("matmul", name="broadcast", a=[3, 8], b=[2, 8, 5]),
        case("matmul", name="vector", a=[8], b=[8, 5]),
        case("matmul", {"quantize": "q4_0"}, "block", a=[3, 33], b=[33, 5]),
        case("softmax", {"quantize": "q4_0"}, "quantized", x=[32]),
        case("matmul", {"quantize": "q4_k"}, "long block", a=[3, 64], b=[64, 5]),
        case("matmul", {"quantize": "q4_0"}, "nan", {"hard_values": "nonfinite"}, a=[3, 256], b=[256, 5]),
        case("rope", name="odd", changes={"params": {"n_dims": 4}}, x=[2, 1, 5], positions=[2]),
    )
    assert [result["status"] for result in results] == ["unsupported"] * 12


def test_a_missing_device_is_not_replaced_by_the_cpu():
    error = run_one(case("softmax", {"device": "cuda99"}, x=[4]))["error"]
    assert error["kind"] == "infrastructure"
    assert "has no cuda99" in error["message"]


def test_activations_too_small_to_quantise_are_zero_in_the_reference_too():
    tiny = case("matmul", {"quantize": "q4_0"}, changes={"hard_values": "tiny"}, a=[5, 64], b=[64, 7])
    assert run_one(tiny)["status"] == "passed"


def test_the_guards_catch_what_ggml_does_outside_its_result(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    padding = {"params": {"left": 1, "right": 1}}
    # Rows of 7 floats end between two of ggml's alignments.
    results = run_all(
        case("pad_reflect_1d", (), "a row too many", padding, x=[2, 5]),
        case("pad_reflect_1d", (), "a row too few", padding, x=[3, 5]),
        case("softmax", (), "one late", x=[4, 7]),
        case("softmax", (), "one early", x=[5, 7]),
        case("softmax", (), "in place", x=[6, 7]),
        case("softmax", (), "before the input", x=[7, 7]),
        case("layer_norm", (), "in a step", x=[4, 7], weight=[7]),
        case("matmul", {"quantize": "q8_0"}, "over the weights", a=[6, 64], b=[64, 5]),
        case("softmax", (), "sound", x=[8, 7]),
    )
    assert [result["error"] or result["status"] for result in results] == ["failed"] * 8 + ["passed"]
    reports = [result["report"] for result in results]
    expected = [(0, 7), (0, 0), (0, 1), (1, 0), (0, 0), (0, 0), (0, 1), (0, 0), (0, 0)]
    assert [(x["guards"]["before"]["errors"], x["guards"]["after"]["errors"]) for x in reports] == expected
    assert [x["modified_inputs"] for x in reports] == [[], [], [], [], ["x"], ["x"], [], ["b"], []]
    assert reports[0]["findings"][0]["cause"] == "out_of_bounds"
    assert reports[1]["findings"][0]["message"] == "The kernel never wrote 7 of 21 elements."


def test_an_aliased_or_converted_output_raises_no_alarm():
    results = run_all(
        case("softmax", (), "alias", {"output": {"alias": "x"}}, x=[3, 7]),
        case("softmax", (), "padded", {"output": {"row_pad": 2}}, x=[3, 7]),
        case("softmax", (), "compat", {"guard_mode": "compat"}, x={"shape": [3, 7], "strides": [1, 4]}),
        case("matmul", (), "cast", {"dtype": "float16"}, a=[3, 8], b=[8, 5]),
    )
    assert [result["error"] or result["status"] for result in results] == ["passed"] * 4
