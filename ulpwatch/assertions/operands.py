"""Reads a call of an assertion: the tensors that it compared, and the tolerance that it applied.

This runs inside other people's tests. So it reads only types whose conversion has no side effect: never an
iterator, and no object by its own `__array__`.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ulpwatch.assertions.audit import Errors, Tolerance

if TYPE_CHECKING:
    from ulpwatch.tensors.dtypes import Array, DType

_MAX_MEMBERS = 256
_MAX_DENSIFIED_ELEMENTS = 2**24
_PIECE_ELEMENTS = 2**18
_SHARED_FROM_BYTES = 2**16
# Up to this many, a loop in Python is quicker than calling NumPy.
_FEW_ELEMENTS = 32
_NUMBERS = (int, float, complex, np.number, np.bool)
_PLAIN_TYPES = frozenset({np.ndarray, float, int, np.float64, np.float32})
_LONG_DOUBLES = "The figures are those of the long doubles rounded to float64."
_EXACT = Tolerance("", 0.0, 0.0, True)
_PLAIN_UFUNCS = np.ndarray.__array_ufunc__


class UnreadableError(Exception):
    """The call may have compared numbers, but we cannot say how. The message is for the user."""


class Pair(NamedTuple):
    """Two tensors of one shape, which may be the test's own memory. `path` is their place in a container."""

    path: str
    actual: "Array"
    expected: "Array"
    tolerance: Tolerance
    # False for Python's integers and lists of them, such as a shape or a count: not a kernel's output.
    is_output: bool = True
    note: str = ""

    def copy(self) -> "Pair":
        """Two large tensors with the same bits share one copy, which is then also hashed once."""
        actual = self.actual.copy()
        is_same = actual.nbytes > _SHARED_FROM_BYTES and _same_bits(self.actual, self.expected)
        return self._replace(actual=actual, expected=actual if is_same else self.expected.copy())

    def step_at(self, value: int) -> float:
        return max(_step_at(self.actual.dtype, value), _step_at(self.expected.dtype, value))

    def is_zero(self) -> bool:
        return not np.count_nonzero(self.actual)

    def peak(self) -> tuple[float, bool]:
        """The largest finite magnitude that is expected, and whether all are finite. It is 0 if no output."""
        if not (self.is_output and np.count_nonzero(self.expected)):
            return 0.0, True
        if self.expected.size <= _FEW_ELEMENTS and self.expected.dtype.char in "fd":
            values = self.expected.ravel().tolist()
            if math.isfinite(sum(values)):
                return max(max(values), -min(values)), True
        peak, all_finite = 0.0, True
        with np.errstate(all="ignore"):
            for piece in _wide_pieces(self.expected):
                sizes = np.abs(piece)
                if not math.isfinite(largest := np.maximum.reduce(sizes)):
                    largest, all_finite = sizes.max(where=np.isfinite(sizes), initial=0), False
                peak = max(peak, float(largest))
        return peak, all_finite

    def errors(self) -> Errors:
        """Of a pair that passed. Its NaN and infinities match, so their differences are NaN and left out."""
        absolute = relative = 0.0
        if (
            self.actual.size <= _FEW_ELEMENTS
            and self.actual.dtype.char in "fd"
            and self.expected.dtype.char in "fdl"
        ):
            for found, wanted in zip(
                self.actual.ravel().tolist(), self.expected.ravel().tolist(), strict=True
            ):
                if found != wanted and (error := abs(found - wanted)) > 0:
                    absolute = max(absolute, error)
                    relative = max(relative, error / abs(wanted) if wanted else math.inf)
            return Errors(absolute, relative)
        with np.errstate(all="ignore"):
            for actual, expected in zip(_wide_pieces(self.actual), _wide_pieces(self.expected), strict=True):
                errors = np.abs(actual - expected)
                if (largest := float(np.fmax.reduce(errors))) > 0:
                    absolute = max(absolute, largest)
                    relative = max(relative, float(np.fmax.reduce(errors / np.abs(expected))))
        return Errors(absolute, relative)

    def usage(self) -> float:
        """The largest share of its allowance that any element uses."""
        rtol, atol, usage = self.tolerance.rtol, self.tolerance.atol, 0.0
        if not (rtol or atol):
            return usage
        with np.errstate(all="ignore"):
            for actual, expected in zip(_wide_pieces(self.actual), _wide_pieces(self.expected), strict=True):
                shares = np.abs(actual - expected) / (atol + rtol * np.abs(expected) if rtol else atol)
                usage = float(np.fmax.reduce(shares, initial=usage))
        return usage


def read_call(assertion: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Pair]:
    """The pairs of a call. There are none if it compared only text, dtypes, empty tensors and the like."""
    pairs = []
    for pair in _READERS[assertion](*args, **kwargs):
        pairs.append(pair)
        if len(pairs) > _MAX_MEMBERS:
            raise UnreadableError(f"it compares more than {_MAX_MEMBERS} tensors")
    return pairs


# Each reader has its assertion's signature, as far as that bears on the tolerance.


def _allclose(
    actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, equal_nan: Any = True, *_: Any, **__: Any
) -> Iterator[Pair]:
    return _pair("", actual, desired, Tolerance("rtol", _limit(rtol), _limit(atol), bool(equal_nan)))


def _array_equal(actual: Any, desired: Any, *_: Any, **__: Any) -> Iterator[Pair]:
    return _pair("", actual, desired, _EXACT)


def _equal(actual: Any, desired: Any, *_: Any, **__: Any) -> Iterator[Pair]:
    for member in _members("", actual, desired):
        yield from _pair(*member, _EXACT)


def _array_almost_equal(actual: Any, desired: Any, decimal: Any = 6, *_: Any, **__: Any) -> Iterator[Pair]:
    return _pair("", actual, desired, Tolerance("decimal", 0.0, 1.5 * 10.0 ** -float(decimal), True, decimal))


def _almost_equal(actual: Any, desired: Any, decimal: Any = 7, *_: Any, **__: Any) -> Iterator[Pair]:
    return _array_almost_equal(actual, desired, decimal)


def _approx_equal(actual: Any, desired: Any, significant: Any = 7, *_: Any, **__: Any) -> Iterator[Pair]:
    """NumPy counts the digits from the power of ten below the mean of the two magnitudes."""
    for pair in _pair("", actual, desired, _EXACT):
        mean = (abs(pair.actual.item()) + abs(pair.expected.item())) / 2
        atol = 10.0 ** (math.floor(math.log10(mean)) + 1 - float(significant)) if 0 < mean < math.inf else 0.0
        yield pair._replace(tolerance=Tolerance("significant", 0.0, atol, True, significant))


def _nulp(x: Any, y: Any, nulp: Any = 1) -> Iterator[Pair]:
    return _in_ulps(x, y, "nulp", nulp, None)


def _max_ulp(a: Any, b: Any, maxulp: Any = 1, dtype: Any = None) -> Iterator[Pair]:
    return _in_ulps(a, b, "maxulp", maxulp, dtype)


def _in_ulps(actual: Any, expected: Any, keyword: str, ulps: Any, dtype: Any) -> Iterator[Pair]:
    for pair in _pair("", actual, expected, _EXACT):
        if pair.note == _LONG_DOUBLES:
            raise UnreadableError("it counts the ULPs of long doubles")
        common = np.dtype(dtype or np.common_type(pair.actual, pair.expected))
        rtol, atol = (_limit(ulps) * _step_at(common, value) for value in (1, 0))
        tolerance = Tolerance(keyword, rtol, atol, keyword == "maxulp", _limit(ulps))
        with np.errstate(all="ignore"):
            actual, expected = (x.astype(common, copy=False) for x in (pair.actual, pair.expected))
        yield pair._replace(actual=actual, expected=expected, tolerance=tolerance)


def _array_less(*_: Any, **__: Any) -> Iterator[Pair]:
    raise UnreadableError("it states an order, and has no expected value")


def _torch_close(
    actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, equal_nan: Any = False, **_: Any
) -> Iterator[Pair]:
    torch, comparison = sys.modules["torch"], sys.modules["torch.testing._comparison"]

    def dtype_of(value: Any) -> Any:
        while isinstance(value, list | tuple) and value:
            value = value[0]
        if isinstance(value, torch.Tensor):
            return value.dtype
        # PyTorch compares NumPy's scalars as Python's.
        value = value.item() if isinstance(value, np.generic) else value
        return getattr(torch, np.asarray(value).dtype.name)

    for path, found, wanted in _members("", actual, expected):
        for pair in _pair(path, found, wanted, _EXACT, broadcast=False):
            stated = rtol is not None and atol is not None
            limits = (
                (rtol, atol) if stated else comparison.default_tolerances(dtype_of(found), dtype_of(wanted))
            )
            tolerance = Tolerance("rtol", _limit(limits[0]), _limit(limits[1]), bool(equal_nan))
            # It compares two `bool`s by identity, whatever the tolerance.
            by_identity = pair.actual.dtype == bool and not hasattr(found, "__dlpack__")
            yield pair._replace(tolerance=_EXACT if by_identity else tolerance)


def _triton_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, *_: Any, **__: Any) -> Iterator[Pair]:
    torch = sys.modules["torch"]
    x, y = (each if isinstance(each, torch.Tensor) else torch.tensor(each) for each in (x, y))
    atol, rtol = (
        default if given is None else _limit(given(x.dtype) if callable(given) else given)
        for given, default in ((atol, 1e-2), (rtol, 0.0))
    )
    # For a single element it calls `np.allclose`, in which NaN does not match NaN.
    return _pair("", x, y, Tolerance("rtol", rtol, atol, x.numel() > 1 or y.numel() > 1))


_READERS: dict[str, Callable[..., Iterator[Pair]]] = {
    "numpy.testing.assert_allclose": _allclose,
    "numpy.testing.assert_almost_equal": _almost_equal,
    "numpy.testing.assert_approx_equal": _approx_equal,
    "numpy.testing.assert_array_almost_equal": _array_almost_equal,
    "numpy.testing.assert_array_almost_equal_nulp": _nulp,
    "numpy.testing.assert_array_equal": _array_equal,
    "numpy.testing.assert_array_less": _array_less,
    "numpy.testing.assert_array_max_ulp": _max_ulp,
    "numpy.testing.assert_equal": _equal,
    "torch.testing.assert_close": _torch_close,
    "triton.testing.assert_close": _triton_close,
}


def _limit(given: Any) -> float:
    if type(given) in (float, int) and 0 <= given < math.inf:
        return float(given)
    if getattr(given, "ndim", 0) or isinstance(given, list | tuple):
        raise UnreadableError("its tolerance is an array")
    limit = float(given.item() if hasattr(given, "item") else given)
    if not limit >= 0:
        raise UnreadableError(f"its tolerance is {limit}")
    return min(limit, sys.float_info.max)


def _members(path: str, actual: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Pairs up the members of two dicts or sequences. Numbers of one type in a sequence are one tensor."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            raise UnreadableError("the keys differ")
        members = [(key, actual[key], value) for key, value in expected.items()]
    elif isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        if _are_alike_numbers(actual) and _are_alike_numbers(expected):
            members = []
            yield path, actual, expected
        elif len(actual) != len(expected):
            raise UnreadableError("the lengths differ")
        else:
            members = list(zip(range(len(actual)), actual, expected, strict=True))
    else:
        members = []
        yield path, actual, expected
    for key, found, wanted in members:
        name = key if isinstance(key, str) and key.isidentifier() else repr(key)
        yield from _members(f"{path}.{name}" if path else name, found, wanted)


def _are_alike_numbers(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    return len(kinds) == 1 and issubclass(kinds.pop(), _NUMBERS)


def _pair(path: str, given: Any, wanted: Any, tolerance: Tolerance, broadcast: bool = True) -> Iterator[Pair]:
    """Yields the one pair, or none if there are no numbers to compare."""
    actual, expected, note = _as_numbers(given), _as_numbers(wanted), ""
    if actual is None or expected is None:
        return
    is_output = actual.dtype.kind not in "iub" or not isinstance(given, (int, list, tuple))
    if actual.shape != expected.shape:
        if not broadcast or (actual.ndim and expected.ndim):
            raise UnreadableError(f"the shapes differ: {list(actual.shape)} and {list(expected.shape)}")
        # Quicker than `np.broadcast_to` for the small tensors that most assertions have.
        if actual.ndim:
            expected = np.ndarray(actual.shape, expected.dtype, expected.copy(), 0, (0,) * actual.ndim)
        else:
            actual = np.ndarray(expected.shape, actual.dtype, actual.copy(), 0, (0,) * expected.ndim)
    if not actual.size:
        return
    if hasattr(given, "_mask") or hasattr(wanted, "_mask"):
        masks = [np.ma.getmaskarray(x) for x in (given, wanted) if np.ma.isMaskedArray(x)]
        if masks and (masked := np.logical_or(masks[0], masks[-1])).any():
            actual, expected = (np.where(masked, np.zeros((), x.dtype), x) for x in (actual, expected))
            note = "Masked elements count as zero in both tensors."
    if actual.dtype.char in "gG" or expected.dtype.char in "gG":
        with np.errstate(all="ignore"):
            actual, expected = (
                x.astype(complex if x.dtype.kind == "c" else float) for x in (actual, expected)
            )
        note = _LONG_DOUBLES
    yield Pair(path, actual, expected, tolerance, is_output, note)


def _as_numbers(value: Any) -> "Array | None":
    """None for what holds no numbers, such as text, a date or a dtype."""
    if type(value) in _PLAIN_TYPES:
        array = np.asarray(value)
    elif isinstance(value, np.ndarray):
        if type(value).__array_ufunc__ is not _PLAIN_UFUNCS:
            raise UnreadableError(f"a {type(value).__name__} has arithmetic of its own")
        array = np.asarray(value)
    elif isinstance(value, (*_NUMBERS, np.generic, range)):
        array = np.asarray(value)
    elif isinstance(value, list | tuple):
        return np.asarray(value) if _are_alike_numbers(value) and _fit(value) else _stacked(value)
    elif isinstance(value, type | str | bytes | np.dtype | None):
        return None
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _from_torch(value)
    elif type(value).__module__.startswith(("jax", "pandas")) and hasattr(value, "__array__"):
        array = np.asarray(value)
    elif any(hasattr(type(value), method) for method in ("__array__", "__float__", "__getitem__")):
        raise UnreadableError(f"a {type(value).__name__} is not read")
    else:
        return None
    if array.dtype.kind == "O":
        raise UnreadableError("it compares Python objects")
    # Most dtypes of ml_dtypes have the kind "V", as records do.
    return array if array.dtype.kind in "fciub" or array.dtype.type.__module__ == "ml_dtypes" else None


def _fit(numbers: Sequence[Any]) -> bool:
    """Whether NumPy holds them exactly. It makes floats or objects of very large integers."""
    return type(numbers[0]) is not int or -(2**63) <= min(numbers) <= max(numbers) < 2**63


def _stacked(values: Sequence[Any]) -> "Array | None":
    members = [_as_numbers(value) for value in values]
    if any(member is None for member in members):
        return None
    if any(hasattr(type(value), "mask") for value in values):
        raise UnreadableError("it compares a list of masked arrays")
    return np.asarray(members)


def _from_torch(tensor: Any) -> "Array | None":
    # Imported here, because ml_dtypes adds to NumPy's own table of dtypes.
    from ulpwatch.tensors.convert import as_array

    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnreadableError(f"a {type(tensor).__name__} has arithmetic of its own")
    # A test's modes and a subclass's hooks must not see these calls.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if tensor.is_meta:
            return None
        if tensor.is_nested or (tensor.layout != torch.strided and tensor.numel() > _MAX_DENSIFIED_ELEMENTS):
            raise UnreadableError("it is a nested tensor, or a large sparse one")
        # Exporting a copy-on-write tensor would end its sharing.
        is_shared = tensor.layout == torch.strided and getattr(torch._C, "_is_cow_tensor", lambda _: False)(
            tensor
        )
        tensor = tensor.detach().clone() if is_shared else tensor.detach()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        return as_array(tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor)


@cache
def _step_at(dtype: "DType", value: int) -> float:
    """The distance from `value` to the next. Integers and long doubles are compared as float64."""
    if dtype.kind in "iub" or "int" in dtype.name or dtype.char in "gG":
        return math.ulp(value)
    with np.errstate(all="ignore"):
        return float(np.spacing(np.full((), value, dtype).real))


def _same_bits(first: "Array", second: "Array") -> bool:
    """False if it would take a copy to tell."""
    if first.dtype != second.dtype or not (first.flags.c_contiguous and second.flags.c_contiguous):
        return False
    word = f"u{min(first.itemsize, 8)}"
    return np.array_equal(first.view(word), second.view(word))


def _wide_pieces(tensor: "Array") -> Iterator["Array"]:
    wide, flat = complex if tensor.dtype.kind == "c" else float, tensor.reshape(-1)
    for start in range(0, flat.size, _PIECE_ELEMENTS):
        yield flat[start : start + _PIECE_ELEMENTS].astype(wide, copy=False)
