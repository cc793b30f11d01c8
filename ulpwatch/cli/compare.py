"""`ulpwatch compare`."""

from pathlib import Path
from typing import Annotated

import typer

from ulpwatch.cli.output import exit_with, print_json
from ulpwatch.errors import InputError, within


def compare(
    actual: Annotated[Path, typer.Argument(help="The kernel's output: .npy, .safetensors or raw bytes.")],
    expected: Annotated[Path, typer.Argument(help="The reference, which may be of a wider dtype.")],
    check: Annotated[
        list[str] | None, typer.Option(help="Such as 'ulp:max=2'. May be repeated. The default is allclose.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="The dtype of a file that does not state one.")] = None,
    shape: Annotated[str | None, typer.Option(help="The shape of a raw file, such as 3,4.")] = None,
    bound: Annotated[Path | None, typer.Option(help="The bound tensor of a TOSA dot-product rule.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Compare two tensor files, with no server."""
    import ulpwatch
    from ulpwatch.tensors.dtypes import parse_dtype
    from ulpwatch.tensors.layout import TensorType, parse_shape

    with within("--check"):
        checks = [parse_check(text) for text in check] if check else None
    with within("--shape"):
        sizes = None if shape is None else parse_shape(shape)
    tensors = [
        ulpwatch.load(path, dtype=dtype, shape=sizes) if path else None for path in (actual, expected, bound)
    ]
    found = [TensorType.of(tensor) for tensor in tensors if tensor is not None]
    if dtype and parse_dtype(dtype) not in [tensor.dtype for tensor in found]:
        raise InputError(f"the files state their own dtypes: {found[0]} and {found[1]}", "--dtype")
    if sizes not in (None, *(tensor.shape for tensor in found)):
        raise InputError(f"the files state their own shapes: {found[0]} and {found[1]}", "--shape")
    report = ulpwatch.compare(tensors[0], tensors[1], checks, tensors[2])
    if as_json:
        print_json(report.to_dict())
    else:
        print(report.summary())
    exit_with(report.status)


def parse_check(text: str) -> dict[str, str]:
    """Reads `rule:key=value,key=value`. The rule converts each value to its parameter's type."""
    rule, _, settings = text.partition(":")
    check = {"rule": rule.strip()}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals or key.lower() in check:
            raise InputError(f"cannot read {setting!r}; write 'rule:key=value,key=value', with each key once")
        check[key.lower()] = value
    return check
