"""Traces NumPy code, with an array subclass that turns each operation into a step.

Code that gets round the subclass still computes in float64, and still passes on the noise of earlier steps.
Only its own rounding goes unseen, and `Run.note_untraced` is told.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod, wraps
from typing import Any

import numpy as np

from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import FORMATS, Array, DType, is_complex, is_integer, part_dtype, widen
from ulpwatch.tensors.rounding import round_to
from ulpwatch.tracing.steps import (
    FLOAT64,
    Kind,
    Run,
    Step,
    SumOrigin,
    UnmodelledError,
    Value,
    call_traced,
    widest,
)

# None outside a traced function, and inside one of its steps.
_RUN: ContextVar[Run | None] = ContextVar("run", default=None)
_SHOWS_NOMINAL = ContextVar("shows_nominal", default=False)

_NAMES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "negative": "neg",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "expit": "sigmoid",
}
_KINDS = {
    name: kind
    for kind, names in {
        Kind.ARITHMETIC: "add sub mul div",
        Kind.THRESHOLD: "floor ceil trunc rint round around sign heaviside floor_divide",
        Kind.KINK: "maximum minimum fmax fmin clip",
        Kind.ORDER: "argmax argmin argsort argpartition nanargmax nanargmin",
        Kind.MOVE: """
            neg positive absolute fabs conjugate copysign where select choose concatenate stack hstack vstack
            dstack column_stack block pad roll tile repeat take take_along_axis tril triu diag diagonal sort
            partition flip fliplr flipud rot90 split array_split hsplit vsplit unstack broadcast_to
            broadcast_arrays meshgrid sliding_window_view copy delete insert append resize unique compress
            extract nan_to_num real imag nanmax nanmin
        """,
        Kind.LINEAR: """
            dot vdot inner vecdot matvec vecmat matmul tensordot einsum outer kron convolve correlate
        """,
    }.items()
    for name in names.split()
}
# NumPy writes these in Python, with operations that are themselves traced.
_COMPOSITE = """
    sum mean var std average prod cumsum cumprod max min amax amin ptp any all clip diff trace norm astype
    reshape ravel transpose swapaxes moveaxis squeeze expand_dims matrix_transpose atleast_1d atleast_2d
    atleast_3d shape ndim size result_type iscomplexobj isrealobj put_along_axis apply_along_axis
""".split()  # noqa: SIM905
_CONVERTERS = ("array", "asarray", "ascontiguousarray", "asfortranarray")
_CREATORS = ("zeros", "ones", "empty", "full", "arange", "linspace", "eye", "tri")


class TracedArray(np.ndarray[Any, Any]):
    """It holds float64 values, but its `dtype` is the nominal one.

    To NumPy's and SciPy's own code that is float64, with the nominal dtype in its metadata.
    """

    nominal: DType | None = None
    raw = False
    from_sum: SumOrigin | None = None
    widened_from: DType | None = None
    # For a view of another array's bits: passes a change on to that array.
    write_back: Callable[[], None] | None = None

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, TracedArray):
            self.nominal, self.raw, self.write_back = source.nominal, source.raw, source.write_back
            self.widened_from = source.widened_from
            if self.size == source.size and self.flags.c_contiguous and source.flags.c_contiguous:
                self.from_sum = source.from_sum

    @property
    def dtype(self) -> DType:
        own: DType = _plain(self).dtype
        if self.nominal is None:
            return own
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if _SHOWS_NOMINAL.get() and not caller.startswith(("numpy.", "scipy.", "torch.")):
            return np.result_type(self.nominal, np.complex64) if is_complex(own) else self.nominal
        return np.dtype(own.type, metadata={"nominal": self.nominal})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, out = _NAMES.get(ufunc.__name__, ufunc.__name__), options.pop("out", None)
        if method == "at":
            inputs[0][...] = _step(name, Kind.SCATTER if name == "add" else Kind.MOVE, _at(ufunc), inputs, {})
            return None
        inputs = tuple(np.asarray(x) if isinstance(x, list | tuple | range) else x for x in inputs)
        mask = options.pop("where", True) if method == "__call__" else True
        kind = _KINDS.get(name, Kind.FUNCTION)
        axes: tuple[int, ...] = ()
        if name in ("spacing", "nextafter") and _RUN.get():
            raise UnmodelledError(f"The reference calls {name}, and its result depends on the dtype.")
        if name == "matmul" and min(map(np.ndim, inputs)) > 1 and "axes" not in options:
            kind = Kind.MATMUL
        elif method == "reduce" and name == "add" and options.get("where", True) is True:
            axis = options.get("axis", 0)
            every = tuple(range(np.ndim(inputs[0])))
            name, kind, axes = "sum", Kind.SUM, every if axis is None or not every else tuple(np.ravel(axis))
        elif method not in ("__call__", "outer"):
            kinds = {"add": Kind.SCAN, "maximum": Kind.MOVE, "minimum": Kind.MOVE}
            name, kind = f"{ufunc.__name__}.{method}", kinds.get(name, Kind.OPAQUE)
        elif method == "outer" and kind is Kind.ARITHMETIC:
            return ufunc(np.reshape(inputs[0], np.shape(inputs[0]) + (1,) * np.ndim(inputs[1])), inputs[1])
        elif name == "square" or (name == "pow" and type(inputs[1]) is int and inputs[1] == 2):
            name, kind, ufunc, inputs = "mul", Kind.ARITHMETIC, np.multiply, (inputs[0], inputs[0])
        results = _step(name, kind, getattr(ufunc, method), inputs, options, axes)
        if out is None:
            return results
        for target, result in zip(out, results if isinstance(results, tuple) else [results], strict=True):
            stored = result if mask is True else np.where(mask, result, target)
            target[...] = stored if isinstance(target, TracedArray) else _escaped(stored)
        return out[0] if len(out) == 1 else out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        if name in _COMPOSITE and _RUN.get():
            return super().__array_function__(function, types, args, options)
        if (
            name == "copyto"
            and isinstance(args[0], TracedArray)
            and len(args) == 2
            and "where" not in options
        ):
            args[0][...] = args[1]
            return None
        if name.endswith("_like"):
            return _created(function, (_plain(args[0]), *args[1:]), options, args[0].dtype)
        options = dict(options)
        out, kind = options.pop("out", None), _KINDS.get(name, Kind.OPAQUE)
        if name == "argsort" and (options.get("stable") or options.get("kind") == "stable"):
            name = "stable_sort"
        if name == "nan_to_num" and len(args) < 4 and (nominal := (args or [options["x"]])[0].nominal):
            largest = FORMATS[nominal].largest
            options = {"posinf": largest, "neginf": -largest} | options
        axes: tuple[int, ...] = ()
        if kind is Kind.ORDER and name != "argpartition":
            axis = args[1] if len(args) > 1 else options.get("axis", -1 if name == "argsort" else None)
            axes = () if axis is None else (axis,)
        results = _step(name, kind, function, args, options, axes)
        if out is not None:
            out[...] = results
        return results if out is None else out

    def __getitem__(self, key: Any) -> Any:
        element = super().__getitem__(key)
        return element if isinstance(element, np.ndarray) else _escaped(element)

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        is_tensor = isinstance(value, np.ndarray | list | tuple)
        _plain(self)[key] = _plain(_cast(value, self.dtype)) if is_tensor or type(value) is float else value
        self.raw, self.from_sum, self.widened_from = False, None, None
        if self.write_back:
            self.write_back()

    def astype(self, dtype: Any, *_: Any, copy: Any = True, **__: Any) -> Any:
        return self if not copy and _has_dtype(self, dtype) else _cast(self, dtype)

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        if dtype is None or (inspect.isclass(dtype) and issubclass(dtype, np.ndarray)):
            return super().view(type=type or dtype or TracedArray)
        if _has_dtype(self, dtype):
            return super().view()
        if is_complex(self.dtype) or is_complex(np.dtype(dtype)):
            return super().view(np.complex128 if is_complex(np.dtype(dtype)) else FLOAT64)
        # The bits that the author means are those of the nominal dtype.
        own, other = self.nominal or self.dtype, _nominal(dtype) or np.dtype(dtype)
        bits = _step("view", Kind.THRESHOLD, lambda x: x.astype(own).view(other), [self], {"dtype": other})
        changed = _plain(bits)
        bits.write_back = lambda: self.__setitem__(..., changed.astype(other).view(own))
        return bits

    def tobytes(self, order: Any = "C") -> bytes:
        shown = self.dtype if _SHOWS_NOMINAL.get() else _plain(self).dtype
        return bytes(_escaped(self).astype(shown).tobytes(order))

    def tolist(self) -> Any:
        return _escaped(_plain(self).tolist()) if self.ndim else _plain(self).tolist()

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __str__(self) -> str:
        return str(_plain(self))

    def _as_function(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return function(self, *args, **options)


# These methods are written in C, and would not be seen.
for _name in ("dot", "argmax", "argmin", "argsort", "argpartition", "searchsorted", "round", "nonzero"):
    setattr(TracedArray, _name, partialmethod(TracedArray._as_function, getattr(np, _name)))


def evaluate(
    function: Callable[[dict[str, Any]], Mapping[str, Any]],
    inputs: Mapping[str, Value],
    run: Run,
    shows_nominal: bool,
) -> dict[str, Value]:
    token = _SHOWS_NOMINAL.set(shows_nominal)
    try:
        with _PATCHES.applied(), _running(run):
            outputs = call_traced(function, {name: _traced(value) for name, value in inputs.items()})
    finally:
        _SHOWS_NOMINAL.reset(token)
    return {name: _value(x if isinstance(x, np.ndarray) else as_array(x), run) for name, x in outputs.items()}


@contextmanager
def _running(run: Run | None) -> Iterator[None]:
    token = _RUN.set(run)
    try:
        yield
    finally:
        _RUN.reset(token)


def _step(
    name: str,
    kind: Kind,
    function: Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, Any],
    axes: tuple[int, ...] = (),
) -> Any:
    """Calls `function` as one step, and returns what it does, with its arrays traced."""
    run, options = _RUN.get(), dict(options)
    if run is None:
        return function(*_mapped(_plain, args), **_mapped(_plain, options))
    asked = options.pop("dtype", None)
    if asked is not None and is_integer(np.dtype(asked)) and name != "view":
        options["dtype"] = asked
    with _running(None):
        operands: list[Value] = []
        takes_constants = kind in (Kind.ARITHMETIC, Kind.FUNCTION, Kind.KINK, Kind.CAST) or name in _COMPARING

        def collect(x: Any) -> Any:
            if not isinstance(x, np.ndarray | float) and not (
                takes_constants and isinstance(x, int | complex | np.generic)
            ):
                return x
            operands.append(_value(x, run))
            return _OPERAND

        # Of the keywords, only arrays take part. The others are settings, such as `axis`.
        template = [
            _mapped(collect, args),
            _mapped(lambda x: collect(x) if isinstance(x, np.ndarray) else x, options),
        ]
        returned: list[Any] = []

        def compute(arguments: Sequence[Any]) -> list[Array]:
            remaining = iter(arguments)
            filled = _mapped(lambda x: next(remaining) if x is _OPERAND else x, template)
            returned[:] = [function(*filled[0], **filled[1])]
            found: list[Array] = []
            _mapped(lambda x: found.append(_wide(x)) if _is_numbers(x) else None, returned)
            return found

        nominal = _nominal(asked) or widest(x.nominal for x in operands if x.nominal) or FLOAT64
        if kind is not Kind.CAST and not any(x.is_float for x in operands) and kind is not Kind.ORDER:
            kind = Kind.MOVE if kind not in (Kind.ARITHMETIC, Kind.FUNCTION) else kind
        elif name in _COMPARING:
            kind = Kind.THRESHOLD
        step = Step("product" if kind is Kind.LINEAR else name, kind, operands, compute, nominal, axes)
        results = iter(run.evaluate(step))
        # A run that knows a product's one result does not compute it.
        returned = returned or [np.zeros(0)]
        return _mapped(lambda x: _traced(next(results)) if _is_numbers(x) else x, returned)[0]


_OPERAND = object()
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "searchsorted", "digitize")


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(change, x) for key, x in tree.items()}
    if not isinstance(tree, list | tuple):
        return change(tree)
    members = [_mapped(change, x) for x in tree]
    return type(tree)(*members) if hasattr(tree, "_fields") else type(tree)(members)


def _is_numbers(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OUSMm"


def _plain(x: Any) -> Any:
    return np.ndarray.view(x, np.ndarray) if isinstance(x, TracedArray) else x


def _wide(x: Array | np.generic) -> Array:
    array = np.asarray(x)
    return array if is_integer(array.dtype) else widen(array)


def _value(x: Any, run: Run) -> Value:
    if not isinstance(x, np.ndarray):
        nominal = _nominal(x.dtype) if isinstance(x, np.generic) else None
        return Value(x.item() if isinstance(x, np.generic) else x, nominal)
    plain = _plain(x)
    if is_integer(plain.dtype):
        return Value(plain)
    if isinstance(x, TracedArray) and x.nominal and part_dtype(plain.dtype) == FLOAT64:
        return Value(plain, x.nominal, x.raw, x.from_sum, x.widened_from)
    if not isinstance(x, TracedArray):
        run.note_untraced(plain)
    return Value(widen(plain), _nominal(plain.dtype), raw=True)


def _traced(value: Value) -> TracedArray:
    array: TracedArray = np.ndarray.view(value.data, TracedArray)
    array.nominal, array.raw, array.from_sum = value.nominal, value.raw, value.from_sum
    array.widened_from = value.widened_from
    return array


def _escaped(values: Any) -> Any:
    """Notes that these floats leave the trace."""
    if (run := _RUN.get()) and not isinstance(values, np.integer | np.bool_):
        run.note_untraced(None)
    return _plain(values)


def _nominal(dtype: Any) -> DType | None:
    """The real float dtype that a `dtype` argument stands for, if any."""
    if dtype is None:
        return None
    dtype = np.dtype(dtype)
    nominal: DType = (dtype.metadata or {}).get("nominal", part_dtype(dtype))
    return nominal if nominal in FORMATS else None if is_integer(dtype) else FLOAT64


def _has_dtype(tensor: TracedArray, dtype: Any) -> bool:
    kinds = {_plain(tensor).dtype.kind, np.dtype(dtype).kind}
    if tensor.nominal is None:
        return bool(tensor.dtype == dtype)
    return _nominal(dtype) == tensor.nominal and ("c" not in kinds or len(kinds) == 1)


def _cast(tensor: Any, dtype: Any) -> Any:
    dtype, nominal = np.dtype(dtype), _nominal(dtype)
    if isinstance(tensor, list | tuple):
        tensor = _step("stack", Kind.MOVE, np.array, [tensor], {})
    if nominal is None:
        return _step("cast", Kind.THRESHOLD, lambda x: np.asarray(x).astype(dtype), [tensor], {})
    if FORMATS[nominal].bits <= 8:
        # So coarse a rounding is what the author means to compute, not an error.
        return _step(
            "cast", Kind.THRESHOLD, lambda x: round_to(_wide(x), nominal), [tensor], {"dtype": dtype}
        )
    wide = np.complex128 if is_complex(dtype) else FLOAT64
    return _step("cast", Kind.CAST, lambda x: np.array(x, wide), [tensor], {"dtype": dtype})


def _at(ufunc: np.ufunc) -> Callable[..., Array]:
    def updated(target: Array, *others: Any) -> Array:
        copy = target.copy()
        ufunc.at(copy, *others)
        return copy

    return updated


def _created(function: Callable[..., Any], args: Sequence[Any], options: Any, default: Any = None) -> Any:
    """Calls one of NumPy's constructors, for a traced array."""
    with _running(None):
        made = function(*_mapped(_plain, args), **_mapped(_plain, options))
    if not isinstance(made, np.ndarray) or not _is_numbers(made):
        return made
    if function.__name__.startswith("empty"):
        made[...] = 0
    given = [x for x in (*args, options.get("dtype")) if isinstance(x, np.dtype | type)]
    nominal = None if is_integer(made.dtype) else _nominal(next(iter(given), default or made.dtype))
    # As if it had been computed in float64, so that a constant such as 0.1 gets its rounding error.
    return _traced(Value(_wide(made), nominal))


def _converted(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Calls `np.asarray` or its like, which would otherwise drop the subclass."""
    source, dtype = args[0], args[1] if len(args) > 1 else options.get("dtype")
    if not isinstance(source, np.ndarray):
        members: list[Any] = []
        _mapped(members.append, source)
        if not any(isinstance(x, TracedArray) for x in members):
            return _created(function, args, options)
    elif not isinstance(source, TracedArray):
        return function(*args, **options)
    converted = _step("copy", Kind.MOVE, function, [source], {**options, "dtype": None})
    return converted if dtype is None else converted.astype(dtype, copy=False)


class _Patches:
    """Replaces NumPy's constructors while any thread traces. They act as usual for all other callers."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._originals = {name: getattr(np, name) for name in _CONVERTERS + _CREATORS}

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            for name, original in self._originals.items():
                make = _converted if name in _CONVERTERS else _created
                setattr(np, name, _patched(original, make) if self._users else original)


def _patched(original: Callable[..., Any], make: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def constructor(*args: Any, **options: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if _RUN.get() is None or not args or caller.startswith(("numpy.", "torch.")):
            return original(*args, **options)
        return make(original, args, options)

    return constructor


_PATCHES = _Patches()
