"""The quick tests of diagnosis, over every dtype and op."""

import numpy as np
import pytest

from tests.unit.diagnose import test_intermediates, test_lookalikes, test_overruns, test_variants
from tests.unit.diagnose.samples import BFLOAT16, causes, compared, normal
from tests.unit.diagnose.test_values import EXACT
from ulpwatch.tensors.dtypes import DTYPES

HALF = np.float16
each_dtype = pytest.mark.parametrize("dtype", [np.float32, HALF, BFLOAT16])


@pytest.mark.parametrize("dtype", [HALF, BFLOAT16])
@pytest.mark.parametrize("case", test_variants.OTHER_PARAMETERS, ids=lambda case: case[-1])
def test_another_parameter_is_named(dtype, case):
    test_variants.test_another_parameter_is_named(dtype, *case)


@each_dtype
@pytest.mark.parametrize("mode", ["normal", "neox"])
@pytest.mark.parametrize(("positions", "words"), test_variants.OTHER_POSITIONS)
def test_rope_at_other_positions(dtype, mode, positions, words):
    test_variants.test_rope_at_other_positions(dtype, mode, positions, words)


@each_dtype
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("held", [np.asarray, np.copy], ids=["views", "copies"])
def test_a_product_that_reads_past_its_operands(dtype, count, held):
    test_overruns.test_a_product_that_reads_past_its_operands(dtype, count, held)


@pytest.mark.parametrize("op", ["matmul", "softmax", "layer_norm", "log", "rope", "glu"])
@pytest.mark.parametrize("rule", ["auto", "allclose"])
def test_no_message_holds_a_number_that_is_not_finite(op, rule):
    test_lookalikes.test_no_message_holds_a_number_that_is_not_finite(op, rule)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("dtype", "narrow"), [(BFLOAT16, BFLOAT16), (HALF, HALF), (np.float32, BFLOAT16), (HALF, BFLOAT16)]
)
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "softmax"])
def test_a_truncated_scale(op, dtype, narrow, seed):
    test_intermediates.test_a_truncated_scale(op, dtype, narrow, seed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (9, 11), (2, 3, 5, 7)])
def test_unrelated_tensors_of_any_dtype_get_no_computed_cause(dtype, shape):
    random = np.random.default_rng(1)
    expected = random.integers(1, 8, shape)
    actual = (expected + random.integers(0, 6, shape)) % 7 + 1
    if dtype == "float8_e8m0fnu":
        actual, expected = 2.0**actual, 2.0**expected
    if dtype == "bool":
        actual, expected = np.asarray(expected % 2 == 0), np.asarray(expected % 2 == 1)
    found = compared(np.asarray(actual).astype(dtype), np.asarray(expected).astype(dtype), EXACT)
    assert causes(found) == ["unknown"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("atol", [0, 2, 3])
@pytest.mark.parametrize("shape", [(33, 47), (1500,), (4, 19, 21)])
def test_noise_is_unknown_however_little_of_it_is_rejected(shape, atol, seed):
    expected = normal(*shape)
    actual = expected + normal(*shape, seed=seed + 1) * 1.2
    assert causes(compared(actual, expected, [{"rule": "allclose", "atol": atol}])) == ["unknown"]
