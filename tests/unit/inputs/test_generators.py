import numpy as np
import pytest

from tests.kernels import add_case, plans
from ulpwatch.execution.inputs import make_tensor, make_tensors
from ulpwatch.inputs.generators import GENERATORS, generate, parse_literal, seeded_stream
from ulpwatch.tensors.dtypes import DTYPES, widen
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import TensorType

# Stored results regenerate their inputs, so these may never change.
GOLDEN = {
    ("normal", "float32"): "c0e38ef23843d4d2",
    ("normal", "bfloat16"): "268c4c2cc717b8e1",
    ("normal", "float8_e4m3fn"): "4b44c208eb53d1bb",
    ("normal", "int8"): "53990586cf0abd7e",
    ("normal", "uint8"): "abb90977d59a181f",
    ("normal", "complex64"): "2c8fdfa16fbf9574",
    ("uniform", "float64"): "5ad77d1caf27c2e7",
    ("uniform", "float16"): "bb459471ac7cfae9",
    ("zeros", "float32"): "03604c3f9285a7b8",
    ("ones", "float32"): "1e3411e7067d8451",
    ("arange", "int32"): "ed5057f813576294",
}


@pytest.mark.parametrize(("init", "dtype"), GOLDEN)
def test_streams_are_pinned(init, dtype):
    tensor = generate(init, TensorType(DTYPES[dtype], (40, 25)), seeded_stream(7, "a"), scale=3, offset=0.5)
    assert tensor_id(tensor)[:16] == GOLDEN[init, dtype]


def test_every_generator_is_pinned():
    assert {init for init, _ in GOLDEN} == set(GENERATORS)


@pytest.mark.parametrize(("init", "spread"), [("normal", 1), ("uniform", 3**-0.5)])
def test_random_inputs_have_their_distribution(init, spread):
    values = generate(
        init, TensorType(DTYPES["float32"], (40_000,)), seeded_stream("x", "a"), scale=2, offset=5
    )
    assert (values.mean(), values.std()) == pytest.approx((5, 2 * spread), abs=0.04)


def test_inputs_follow_the_seed_or_else_the_name():
    def first_input(name, which="a", **changes):
        return tensor_id(make_tensor(plans(add_case(name, **changes))[0], which, {}.__getitem__))

    assert first_input("one") == first_input("one", dtype=["float32"]) != first_input("two")
    assert first_input("one", seed=0) == first_input("two", seed=0) != first_input("one", "b", seed=0)


def test_literals_keep_large_integers_and_read_special_values_from_text():
    assert parse_literal([2**63 - 1], DTYPES["int64"], None).tolist() == [2**63 - 1]
    values = parse_literal(["NaN", "-Infinity", 1, 0.5], DTYPES["bfloat16"], (2, 2))
    np.testing.assert_array_equal(widen(values), [[np.nan, -np.inf], [1, 0.5]])
    assert parse_literal(["1+2j", 3], DTYPES["complex64"], None).tolist() == [1 + 2j, 3]


def test_hard_values_and_indices_are_pinned():
    lookup = {"x": {"shape": [9, 2]}, "indices": {"shape": [4]}}
    cases = [
        add_case(hard_values=True),
        add_case("get", op="get_rows", inputs=lookup),
        add_case("set", op="set_rows", inputs={**lookup, "rows": {"shape": [4, 2]}}),
    ]
    for case in cases:
        case["kernel"]["args"] = []
    made = [make_tensors(plan, {}.__getitem__) for plan in plans(*cases)]
    assert [tensor_id(tensors["a"] if "a" in tensors else tensors["indices"])[:8] for tensors in made] == [
        "d5abdf85",
        "fb0d8184",
        "02dd3760",
        "0b18e10a",
        "9ce1463c",
        "28dc93f8",
        "03d5f1d9",
    ]
