"""`ulpwatch compare`."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ulpwatch.cli.output import check_writable, exit_with, plain_text, print_json, scan_progress_bars
from ulpwatch.errors import within

if TYPE_CHECKING:
    from ulpwatch.api import Checks
    from ulpwatch.execution.check import CheckedOutput
    from ulpwatch.jsonable import Json
    from ulpwatch.tensors.pairing import FilePair


def compare(
    actual: Annotated[
        Path,
        typer.Argument(
            help="The kernel's output: .npy, .npz, .safetensors, .gguf, .pt, .pb, hex, text or raw."
        ),
    ],
    expected: Annotated[Path, typer.Argument(help="The reference, which may be of a wider dtype.")],
    check: Annotated[
        list[str] | None, typer.Option(help="Such as 'ulp:max=2'. May be repeated. The default is allclose.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="The dtype of a file that does not state one.")] = None,
    expected_dtype: Annotated[str | None, typer.Option(help="That of the reference, if another.")] = None,
    shape: Annotated[str | None, typer.Option(help="The shape of a raw or text file, such as 3,4.")] = None,
    name: Annotated[str | None, typer.Option(help="Compare only the tensor of this name.")] = None,
    expected_name: Annotated[str | None, typer.Option(help="Its name in the reference, if another.")] = None,
    bound: Annotated[Path | None, typer.Option(help="The bound tensor of a TOSA dot-product rule.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page that opens offline.")] = None,
) -> None:
    """Compare two tensor files, with no server. Many tensors are matched by name."""
    from ulpwatch.file_comparison import judge_pair
    from ulpwatch.rules import parse_check_text
    from ulpwatch.tensors.dtypes import parse_dtype
    from ulpwatch.tensors.file_formats.base import StatedType
    from ulpwatch.tensors.files import open_file
    from ulpwatch.tensors.layout import parse_shape
    from ulpwatch.tensors.pairing import FilePair, refuse_unused

    with within("--check"):
        checks = [parse_check_text(text) for text in check] if check else None
    with within("--shape"):
        sizes = None if shape is None else parse_shape(shape)
    stated = StatedType.parse(dtype, sizes)
    with within("--expected-dtype"):
        wide = stated if expected_dtype is None else StatedType(parse_dtype(expected_dtype), stated.shape)
    paths = [path for path in (actual, expected, bound) if path]
    if html:
        check_writable(html, paths)
    opened = (
        open_file(path, given, str(path)) for path, given in zip(paths, (stated, wide, wide), strict=False)
    )
    files = FilePair(*opened).pick(name, expected_name)
    if files.by_name and expected_name is None:
        _compare_many(files, checks, as_json, html)
    tensors = files.read()
    refuse_unused(files, tensors, "--")
    with scan_progress_bars():
        judged = judge_pair(tensors, checks)
    if as_json:
        print_json(judged.report.to_dict())
    else:
        print(judged.report.summary())
    if html:
        _write_page(html, files, checks, judged)
    exit_with(judged.report.status)


def _compare_many(files: "FilePair", checks: "Checks | None", as_json: bool, html: Path | None) -> NoReturn:
    from ulpwatch.client.run_summary import describe_counts, result_details
    from ulpwatch.file_comparison import compare_by_name
    from ulpwatch.tensors.pairing import refuse_unused_by_name

    refuse_unused_by_name(files, "--")
    with scan_progress_bars():
        finished = compare_by_name(files, checks)
    if as_json:
        print_json(finished)
    else:
        for result in sorted(finished["results"], key=lambda result: result["status"] != "passed"):
            print(plain_text(f"{result['status']:11} {result['name']}"))
            if result["status"] != "passed" or result["report"]["warnings"]:
                print(plain_text(textwrap.indent(result_details(result), " " * 12)))
        print(f"\n{finished['status'].upper()}: {describe_counts(finished)}")
    if html:
        _write_page(html, files, checks, finished)
    exit_with(finished["status"])


def _write_page(
    page: Path, files: "FilePair", checks: "Checks | None", found: "CheckedOutput | Json"
) -> None:
    from ulpwatch.html.report_page import render_offline_page

    page.write_text(render_offline_page(files, checks, found), "utf-8", errors="backslashreplace")
