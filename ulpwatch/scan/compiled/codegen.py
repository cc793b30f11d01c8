"""A small layer over llvmlite for writing a function: values, memory, variables, loops and compilation.

An operator on a `Value` appends an instruction. No fast-math flag is ever set, so floats round, and NaN
compares, as in NumPy. Integers are signed, unless a name says otherwise.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding, ir

from ulpwatch.jit import compile_main

F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
Type = Any
# The flag by which `abs`, `ctlz` and `cttz` are defined for every integer.
NO_POISON = ir.IntType(1)(0)

_PREFETCH = "llvm.prefetch.p0"


def _arithmetic(on_floats: str | None, on_integers: str | None) -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        emit = getattr(self.code, str(on_floats if self.is_float else on_integers))
        return self.wrap(emit(self.raw, self.like(other).raw))

    return apply


def _comparison(sign: str) -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        on_floats = self.code.fcmp_unordered if sign == "!=" else self.code.fcmp_ordered
        emit = on_floats if self.is_float else self.code.icmp_signed
        return self.wrap(emit(sign, self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar, or a vector of lanes. A scalar operand is broadcast to the other operand's lanes."""

    def __init__(self, code: ir.IRBuilder, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element: Type = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in (F16, F32, F64)

    __add__, __sub__ = _arithmetic("fadd", "add"), _arithmetic("fsub", "sub")
    __mul__, __truediv__ = _arithmetic("fmul", "mul"), _arithmetic("fdiv", None)
    __floordiv__ = _arithmetic(None, "udiv")
    __and__, __or__, __xor__ = _arithmetic(None, "and_"), _arithmetic(None, "or_"), _arithmetic(None, "xor")
    __lshift__, __rshift__ = _arithmetic(None, "shl"), _arithmetic(None, "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the function runs")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def wrap(self, raw: Any) -> "Value":
        return Value(self.code, raw)

    def typed(self, element: Type) -> Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def like(self, other: "Operand") -> "Value":
        if isinstance(other, Value):
            return other if other.lanes == self.lanes else other.spread(self.lanes)
        return self.wrap(ir.Constant(self.raw.type, [other] * self.lanes if self.lanes else other))

    def spread(self, lanes: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.element, lanes), None)
        return self.wrap(self.code.insert_element(empty, self.raw, I32(0))).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], following: "Value | None" = None) -> "Value":
        mask = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        second = self if following is None else following
        return self.wrap(self.code.shuffle_vector(self.raw, second.raw, mask))

    def halves(self) -> tuple["Value", "Value"]:
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines the lanes in one fixed order, so that the result is the same on any processor."""
        if self.lanes == 1:
            return self.wrap(self.code.extract_element(self.raw, I32(0)))
        return combine(*self.halves()).reduce(combine)

    def count(self) -> "Value":
        """The lanes that are true."""
        return self.as_bits().to(I64).intrinsic("ctpop")

    def as_bits(self) -> "Value":
        """The lanes side by side in one integer, the first one lowest."""
        return self.wrap(self.code.bitcast(self.raw, ir.IntType(self.lanes * self.element.width)))

    def view(self, element: Type) -> "Value":
        return self.wrap(self.code.bitcast(self.raw, self.typed(element)))

    def to(self, element: Type) -> "Value":
        """Converts. An integer is widened with zeros, and becomes a float by its signed value."""
        if element == self.element:
            return self
        if self.is_float:
            name = "fptosi" if element == I32 else "fptrunc" if self.element == F64 else "fpext"
        elif element in (F32, F64):
            name = "sitofp"
        else:
            name = "zext" if element.width > self.element.width else "trunc"
        return self.wrap(getattr(self.code, name)(self.raw, self.typed(element)))

    def intrinsic(self, name: str, *others: "Operand", flags: Sequence[Any] = ()) -> "Value":
        """Calls an LLVM intrinsic whose operands all have the result's type."""
        arguments = [self.raw, *(self.like(other).raw for other in others), *flags]
        full = f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}{self.element.intrinsic_name}"
        signature = ir.FunctionType(self.raw.type, [argument.type for argument in arguments])
        module = self.code.module
        function = module.globals.get(full) or ir.Function(module, signature, full)
        return self.wrap(self.code.call(function, arguments))


Operand = Value | float


def where(condition: Value, chosen: Operand, other: Operand) -> Value:
    """As `np.where`. At least one of `chosen` and `other` must be a Value."""
    model = chosen if isinstance(chosen, Value) else other
    assert isinstance(model, Value)
    model = condition.like(model) if condition.lanes else model
    return model.wrap(model.code.select(condition.raw, model.like(chosen).raw, model.like(other).raw))


def larger(first: Value, second: Operand) -> Value:
    """The maximum, or `second` if either is NaN. That is what the single instruction does."""
    return where(first > second, first, second)


def smaller(first: Value, second: Operand) -> Value:
    """The minimum, or `second` if either is NaN."""
    return where(first < second, first, second)


def is_nan(value: Value) -> Value:
    return value.differs(value)


def is_finite(value: Value) -> Value:
    return abs(value) < float("inf")


class Memory:
    """An array, at an address that need not be aligned."""

    def __init__(self, address: Value, element: Type) -> None:
        self._address, self._element = address, element

    def where(self, condition: Value, other: "Memory") -> "Memory":
        return Memory(where(condition, self._address, other._address), self._element)

    def load(self, index: Operand, lanes: int = 0) -> Value:
        kind = ir.VectorType(self._element, lanes) if lanes else self._element
        return self._address.wrap(self._address.code.load(self._pointer(index, kind), align=1, typ=kind))

    def store(self, index: Operand, value: Value) -> None:
        self._address.code.store(value.raw, self._pointer(index, value.raw.type), align=1)

    def prefetch(self, index: Operand) -> None:
        """A hint, which is harmless past the array's end."""
        pointer, code = self._pointer(index, I8), self._address.code
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        hint = code.module.globals.get(_PREFETCH) or ir.Function(code.module, signature, _PREFETCH)
        # The flags mean: for reading, into the nearest cache, and data (not instructions).
        code.call(hint, [pointer, I32(0), I32(3), I32(1)])

    def _pointer(self, index: Operand, kind: Type) -> Any:
        code = self._address.code
        first = code.inttoptr(self._address.raw, self._element.as_pointer())
        element = code.gep(first, [self._address.like(index).raw], source_etype=self._element)
        return code.bitcast(element, kind.as_pointer())


class Variable:
    def __init__(self, first: Value) -> None:
        self._code = first.code
        with self._code.goto_entry_block():
            self._slot = self._code.alloca(first.raw.type)
        self.set(first)

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.load(self._slot))

    def set(self, value: Value) -> None:
        self._code.store(value.raw, self._slot)


class Program:
    """A function of 64-bit integers, which may be addresses. It returns nothing."""

    def __init__(self, argument_count: int) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * argument_count)
        self._function = ir.Function(ir.Module(), signature, "main")
        self._code = ir.IRBuilder(self._function.append_basic_block())
        body = self._code.append_basic_block()
        self._code.branch(body)
        self._code.position_at_end(body)
        self.arguments = [Value(self._code, argument) for argument in self._function.args]

    def constant(self, number: float, element: Type = I64, lanes: int = 0) -> Value:
        scalar = Value(self._code, element(number))
        return scalar.spread(lanes) if lanes else scalar

    def scratch(self, element: Type, count: int) -> Memory:
        with self._code.goto_entry_block():
            slot = self._code.alloca(element, count)
        slot.align = 64
        return Memory(Value(self._code, self._code.ptrtoint(slot, I64)), element)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._code.if_then(condition.raw):
            yield

    @contextmanager
    def repeating(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self._code.append_basic_block() for _ in range(3))
        self._code.branch(test)
        self._code.position_at_end(test)
        self._code.cbranch(condition().raw, body, after)
        self._code.position_at_end(body)
        yield
        self._code.branch(test)
        self._code.position_at_end(after)

    @contextmanager
    def counting(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        counter = Variable(self.constant(0).like(start))
        with self.repeating(lambda: counter.value < stop):
            yield counter.value
            counter.set(counter.value + step)

    def compile(self) -> Callable[..., None]:
        """Compiles the function for this processor. It runs without the interpreter's lock."""
        self._code.ret_void()
        return compile_main(
            str(self._function.module), [ctypes.c_int64] * len(self.arguments), vectorise=False
        )


@cache
def converts_halves() -> bool:
    """Whether the processor itself widens a float16. Otherwise LLVM would call a library that is not here."""
    features = binding.get_host_cpu_features()
    return bool(features.get("f16c")) or binding.get_process_triple().startswith(("aarch64", "arm64"))
