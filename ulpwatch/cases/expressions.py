"""Integer expressions over a case's names, such as `(N + 15) // 16`. They are walked, never executed."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache

from ulpwatch.errors import InputError, unknown
from ulpwatch.limits import MAX_EXPRESSION_LENGTH

_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def evaluate(expression: int | str, names: Mapping[str, int]) -> int:
    if isinstance(expression, int):
        return expression
    try:
        return _value(_parse(expression), names)
    except ZeroDivisionError:
        raise InputError(f"{expression!r} divides by zero") from None


@lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise InputError(f"an expression has at most {MAX_EXPRESSION_LENGTH} characters")
    try:
        return ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise InputError(f"cannot read {expression!r} as an integer expression") from None


def _value(node: ast.expr, names: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return int(number)
        case ast.Name() | ast.Attribute(value=ast.Name()):
            name = ast.unparse(node)
            if name not in names:
                raise InputError(unknown("name", name, names))
            return names[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, names)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, names), _value(right, names))
    raise InputError(f"{ast.unparse(node)!r} is not allowed here; use names, integers and + - * // %")
