"""The values in a case: the types of its fields, limits on its structure, and integer expressions."""

import ast
import operator
import re
import shlex
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from ulpwatch.errors import InputError, look_up, unknown
from ulpwatch.inputs.generators import GENERATORS, HARD_KINDS
from ulpwatch.inputs.tensile import PATTERNS
from ulpwatch.limits import (
    MAX_DEPTH,
    MAX_EXPRESSION_LENGTH,
    MAX_INTEGER_BITS,
    MAX_KEYS,
    MAX_LIST_ITEMS,
    MAX_RANK,
    MAX_REPORTED_PARTS,
    MAX_VARIABLE_LENGTH,
    MAX_VARIABLES,
)
from ulpwatch.tensors.dtypes import parse_dtype
from ulpwatch.validation import Label, Model, printable_key

TOO_DEEP = f"values may be nested at most {MAX_DEPTH} deep"
TOO_LONG = f"an integer has at most {MAX_INTEGER_BITS} bits"
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def _matching(pattern: str, description: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InputError(f"expected {description}, got {text!r:.80}")
        return text

    return AfterValidator(check)


def _is_integer(value: object) -> bool:
    return type(value) is int and abs(value) < 2**64


def _integer_or_text(value: object) -> object:
    if not (_is_integer(value) or (isinstance(value, str) and value.isprintable())):
        raise InputError(f"expected an integer or a line of text, got {value!r:.60}")
    return value


def _argument(value: object) -> object:
    return value if isinstance(value, float) else _integer_or_text(value)


def _dim(value: object) -> object:
    if not all(map(_is_integer, value if isinstance(value, list) else [value])):
        raise InputError(f"expected an integer or a list of integers, got {value!r:.60}")
    return value


def _dtypes(value: object) -> object:
    return [parse_dtype(name).name for name in value] if isinstance(value, list) else parse_dtype(value).name


def _tiles(value: object) -> object:
    tiles = value if isinstance(value, list) else [value]
    if not 0 < len(tiles) <= 16 or not all(type(tile) is int and 0 < tile <= 2**20 for tile in tiles):
        raise InputError(f"expected a tile size from 1 to 2**20, or a list of up to 16, got {value!r:.60}")
    return value


def _hard_kinds(value: object) -> object:
    known = {kind: kind for kind in HARD_KINDS}
    if isinstance(value, bool):
        return list(known) if value else None
    if isinstance(value, list):
        return [look_up("kind of values", kind, known) for kind in value]
    return look_up("kind of values", value, known)


def _variable(value: object) -> str:
    if type(value) not in (str, int) or len(str(value)) > MAX_VARIABLE_LENGTH:
        raise InputError(
            f"expected an integer, or up to {MAX_VARIABLE_LENGTH:,} characters, got {value!r:.60}"
        )
    return str(value)


def snake_case(name: object) -> object:
    """Reads Tensile's spelling of a name, such as GuardPageFront."""
    if not isinstance(name, str):
        return name
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()


def _generator(name: str) -> str:
    return look_up("init", snake_case(name), {known: known for known in (*GENERATORS, *PATTERNS, "tosa")})


ProjectName = Annotated[
    str,
    _matching(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", "up to 100 letters, digits, dots, dashes and underscores"),
]
Identifier = Annotated[
    str, _matching(r"[A-Za-z_][A-Za-z0-9_]{0,99}", "a name of letters, digits and underscores")
]
TensorId = Annotated[str, _matching(r"[0-9a-f]{64}", "a tensor id of 64 hexadecimal digits")]
IntegerOrText = Annotated[Any, PlainValidator(_integer_or_text, json_schema_input_type=int | str)]
Extents = Annotated[list[IntegerOrText], Field(max_length=MAX_RANK)]
GeneratorName = Annotated[str, AfterValidator(_generator)]
Argument = Annotated[Any, PlainValidator(_argument, json_schema_input_type=int | float | str)]
Dim = Annotated[Any, PlainValidator(_dim, json_schema_input_type=int | list[int])]
Tiles = Annotated[Any, PlainValidator(_tiles, json_schema_input_type=int | list[int])]
HardValues = Annotated[Any, PlainValidator(_hard_kinds, json_schema_input_type=bool | str | list[str])]
SweptDType = Annotated[Any, PlainValidator(_dtypes, json_schema_input_type=str | list[str])]
Variables = Annotated[
    dict[Identifier, Annotated[str, PlainValidator(_variable, json_schema_input_type=int | str)]],
    Field(max_length=MAX_VARIABLES),
]
Flags = Annotated[
    list[Label], BeforeValidator(lambda flags: shlex.split(flags) if isinstance(flags, str) else flags)
]


class FileFree(Model):
    """A table in which a suite may give `file`. Reading the suite replaces it, so here it is an error."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_files(cls, data: Any) -> Any:
        if isinstance(data, dict) and "file" in data:
            raise InputError("only a suite can name a file; send its text, or upload the tensor", "file")
        return data


def check_document(value: Any, depth: int = MAX_DEPTH, key: str = "") -> None:
    """Refuses JSON or TOML that is too deep or too long, or holds text that a database cannot store.

    It runs before any schema, since Pydantic builds an error for each bad item of a list, and since free-form
    values such as `params` have no schema. `key` is the one that the value is under: a tensor's `values` may
    be a longer list, and a report's `parts` and their `evidence` larger objects.
    """
    if isinstance(value, int):
        if value.bit_length() > MAX_INTEGER_BITS:
            raise InputError(TOO_LONG)
    elif isinstance(value, str):
        if _UNSTORABLE.search(value):
            raise InputError(f"text cannot hold a NUL or half a surrogate pair, as {value!a:.60} does")
    elif isinstance(value, dict | list | tuple):
        if not depth:
            raise InputError(TOO_DEEP)
        if isinstance(value, dict):
            _check_table(value, depth - 1, MAX_REPORTED_PARTS if key in ("parts", "evidence") else MAX_KEYS)
        else:
            _check_list(value, depth - 1, key == "values")


def _check_table(table: dict[Any, Any], depth: int, most_keys: int) -> None:
    if len(table) > most_keys:
        raise InputError(f"an object has at most {most_keys:,} keys, got {len(table):,}")
    for key, item in table.items():
        try:
            check_document(key, 0)
            check_document(item, depth, key)
        except InputError as error:
            raise _prefixed(printable_key(key), error) from None


def _check_list(items: list[Any] | tuple[Any, ...], depth: int, is_tensor: bool) -> None:
    if len(items) > MAX_LIST_ITEMS and not is_tensor:
        raise InputError(f"a list has at most {MAX_LIST_ITEMS:,} items, got {len(items):,}")
    for number, item in enumerate(items):
        try:
            if type(item) is not float:
                check_document(item, depth, "values" if is_tensor else "")
        except InputError as error:
            raise _prefixed(f"[{number}]", error) from None


def _prefixed(step: str, error: InputError) -> InputError:
    """Does what `within` does, which would cost more than the check if it were entered for each value."""
    separator = "." if error.field and not error.field.startswith("[") else ""
    return InputError(error.message, step + separator + error.field)


def evaluate(expression: int | str, names: Mapping[str, int]) -> int:
    """Computes an integer expression such as `(N + 15) // 16` from its syntax tree, without `eval`."""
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
