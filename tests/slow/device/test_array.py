"""A device's array gives what NumPy gives: the same values, dtype and shape."""

import numpy as np
import pytest

from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, without_spare_bits
from ulpwatch.tensors.rounding import round_to

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 5e-324, 1e-40, 0.5, -1.5, 2.5, 3.0, -7.25, 3e38, 1e308]
ARITHMETIC = "add subtract multiply maximum minimum fmax fmin equal not_equal less less_equal greater"
UFUNCS = {
    "float64": f"""
        {ARITHMETIC} divide absolute negative square sqrt exp exp2 expm1 log log2 logaddexp tanh cosh hypot
        floor ceil trunc rint sign copysign isfinite isinf isnan
    """,
    "float32": f"{ARITHMETIC} divide sqrt sign rint",
    "int32": f"{ARITHMETIC} bitwise_and bitwise_xor invert bitwise_count absolute sign divide",
    "int64": f"{ARITHMETIC} bitwise_count",
    "bool": "add multiply maximum bitwise_and bitwise_or invert equal",
} | {f"uint{bits}": f"{ARITHMETIC} bitwise_xor invert" for bits in (8, 16, 32, 64)}


def values_of(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array(FLOATS).astype(dtype)
    bits = np.array(
        [0, 1, 2, 77, 2**7, 2**15, 2**31 + 5, 2**53 + 1, 2**63 - 1, 2**63 + 1025, 2**64 - 1], "u8"
    )
    return bits.astype(dtype)


@pytest.fixture
def same(gpu):
    from ulpwatch.tensors.device import DeviceArray

    def check(formula, *arrays, rtol=0):
        wanted = formula(*(x.copy() for x in arrays))
        found = formula(*(DeviceArray.on(gpu.device, x) for x in arrays))
        assert isinstance(found, DeviceArray if np.ndim(wanted) else type(wanted))
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if rtol and found.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol)
        else:
            np.testing.assert_array_equal(
                *(x.astype("f8") if x.dtype in FORMATS else x for x in (found, wanted))
            )

    return check


@pytest.mark.parametrize("dtype", UFUNCS)
def test_element_wise_functions(same, dtype):
    x = values_of(dtype)
    for name in UFUNCS[dtype].split():
        ufunc = getattr(np, name)
        is_exact = name in ARITHMETIC.split() or name in ("divide", "rint")
        same(
            ufunc,
            *[x[:, None], x][: ufunc.nin],
            rtol=0 if is_exact else 2 * np.finfo(x.dtype if x.dtype.kind == "f" else "f8").eps,
        )


def test_numbers_and_other_dtypes_promote_as_in_numpy(same):
    for dtype in ("float32", "int8", "bool", "uint32"):
        x = values_of(dtype)
        for other in (2, 0.1, True, np.float64(0.1), np.array(3), np.arange(len(x), dtype="i2")):
            same(lambda x, other=other: other * x + other, x)
            same(lambda x, other=other: np.where(x > 0, x, other), x)


def test_exponents_and_shifts_are_exact(same):
    x = values_of("float64")
    same(lambda x: np.ldexp(*np.frexp(x)), x)
    same(lambda n: np.ldexp(1.0, n), np.arange(-1080, 1030, dtype="i4"))
    for dtype in ("uint8", "uint32", "uint64", "int64"):
        same(lambda x, n: x >> n, values_of(dtype)[:, None], np.array([0, 1, 7], dtype))


@pytest.mark.parametrize("name", [name for name in DTYPES if "complex" not in name])
def test_conversions(same, name):
    dtype = DTYPES[name]
    codes = np.arange(256, dtype="u1") if dtype.itemsize == 1 and name != "bool" else None
    x = values_of(dtype) if codes is None else without_spare_bits(codes.view(dtype))
    same(lambda x: x.astype("f8"), x)
    if dtype in FORMATS and FORMATS[dtype].bits >= 8:
        # The second rounds the other way if it goes through float32.
        same(
            lambda x: round_to(x, dtype), np.array([*FLOATS, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 65520])
        )


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint64", "bool"])
def test_reductions(same, dtype):
    # Without the tiny and the huge floats, a sum is exact in any order.
    values = np.delete(values_of(dtype), [6, 7] if dtype == "float64" else [])[:-2]
    x = np.random.default_rng(0).choice(values, (3, 4, 5))
    for axis in (None, 0, -1, (0, 2), ()):
        for ufunc in (np.add, np.maximum, np.minimum, np.fmax, np.fmin, np.logical_or, np.logical_and):
            same(lambda x, u=ufunc, axis=axis: u.reduce(x, axis), x)
        same(lambda x, axis=axis: x.max(axis, keepdims=True, where=x > 0, initial=0), x)
        same(lambda x, axis=axis: x[:0].max(axis, initial=1), x)
        same(lambda x, axis=axis: x.sum(axis, where=x < 100), x)
    same(np.sort, x)
    same(lambda x: x.argmax(), x)
    same(lambda x: np.maximum.accumulate(x, 1), x)
    same(lambda x: np.fmax.reduceat(x, np.array([0, 1, 4]), axis=2), x)


KEYS = [
    np.s_[1],
    np.s_[1, 2, 3],
    np.s_[1, 2, 3, ...],
    np.s_[..., 1::2, None],
    np.s_[0, :, np.array([4, -1, 0])],
    np.s_[..., np.array([[1], [2]]), np.array([0, 3])],
    np.s_[np.array([True, False, True]), ..., 2],
    np.s_[:, np.arange(20).reshape(4, 5) % 3 == 0],
    np.s_[[0, 2]],
    np.True_,
    (),
]


@pytest.mark.parametrize("key", KEYS)
def test_indexing(same, key):
    def assigned(x):
        x[key] = -x[key]
        return x

    x = np.arange(60.0).reshape(3, 4, 5)
    same(lambda x: x[key] + 0, x)
    same(assigned, x)


def test_an_index_out_of_range_never_reaches_the_device(gpu):
    from ulpwatch.tensors.device import DeviceArray

    x, beyond = DeviceArray.on(gpu.device, np.ones((2, 3))), np.array([[0], [3]])
    for places in (beyond, -1 - beyond, asarray(beyond, like=x)):
        with pytest.raises(IndexError):
            x[..., places]
        with pytest.raises(IndexError):
            np.take_along_axis(x, places, -1)
        with pytest.raises(IndexError):
            np.put_along_axis(x, places, 0.0, -1)


def test_a_write_to_a_copy_on_the_host_is_not_lost_in_silence(gpu):
    from ulpwatch.tensors.device import DeviceArray

    with pytest.raises(ValueError, match="read-only"):
        np.asarray(DeviceArray.on(gpu.device, np.ones(3)))[0] = 2
