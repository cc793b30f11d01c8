"""Pairs the tensors of two files. A text file takes its dtype and shape from the other where that is safe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ulpwatch.errors import InputError
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, Shape, dtype_of, is_integer
from ulpwatch.tensors.file_formats.text import (
    holds_large_integers,
    text_shape,
    text_values,
    values_printed_from,
)
from ulpwatch.tensors.files import TensorFile, label_errors
from ulpwatch.tensors.layout import TensorType


@dataclass(frozen=True)
class FilePair:
    """The files of one comparison."""

    actual: TensorFile
    expected: TensorFile
    bound: TensorFile | None = None

    @property
    def by_name(self) -> bool:
        """Whether tensors are matched by name, with a result for each, instead of giving one report."""
        sides = self.actual, self.expected
        if not all(file.has_names for file in sides):
            return False
        if any(len(file.entries) > 1 for file in sides):
            return True
        # A .safetensors must name even a lone tensor, and arr_0 is what np.savez calls one with no name.
        names = {*self.actual.entries, *self.expected.entries} - {"arr_0"}
        return len(names) > 1 and any(file.format != "safetensors" for file in sides)

    def names(self) -> Iterator[tuple[str, str | None]]:
        """Each name on either side, with the role of the file that lacks it, if one does."""
        for name in self.expected.entries:
            yield name, None if name in self.actual.entries else "actual"
        yield from ((name, "expected") for name in self.actual.entries if name not in self.expected.entries)

    def pick(self, name: str | None, expected_name: str | None = None) -> "FilePair":
        """`name` applies to each file that has names. `expected_name` overrides it for the reference."""
        expected_name = expected_name or (name if self.expected.has_names else None)
        return FilePair(
            self.actual.pick(name if self.actual.has_names or not self.expected.has_names else None),
            self.expected.pick(expected_name),
            self.bound and self.bound.pick(name if self.bound.has_names else None),
        )

    def read(self) -> dict[str, Array]:
        """One tensor of each file, by its role."""
        if self.expected.table is None:
            expected = self.expected.read()
            actual = _read_actual(self.actual, dtype_of(expected), expected.shape)
        else:
            actual = _read_actual(self.actual, self._dtype_of_two_texts(), None)
            expected = read_reference(self.expected, dtype_of(actual), actual.shape)
        bound = {"bound": read_reference(self.bound, dtype_of(actual), actual.shape)} if self.bound else {}
        return {"actual": actual, "expected": expected, **bound}

    def _dtype_of_two_texts(self) -> DType | None:
        actual, expected = self.actual.table, self.expected.table
        return DTYPES["int64"] if actual and expected and holds_large_integers(actual, expected) else None


def describe_absence(name: str, lacking: str) -> str:
    present = "expected" if lacking == "actual" else "actual"
    return f"the tensor {name!r} is missing from the {lacking} file; only the {present} file has it"


def read_reference(file: TensorFile, actual_dtype: DType | None, actual_shape: Shape | None) -> Array:
    """Reads a reference or a bound. Text stays float64, unless it was printed from a narrower dtype."""
    if file.table is None:
        return file.read()
    stated = file.stated.dtype
    dtype = actual_dtype if stated is None else stated
    with label_errors(file.label):
        shape = text_shape(file.table, file.stated.shape, actual_shape)
        values = None if dtype is None else values_printed_from(file.table, dtype, needs_proof=stated is None)
        return (text_values(file.table, None) if values is None else values).reshape(shape)


def _read_actual(file: TensorFile, expected_dtype: DType | None, expected_shape: Shape | None) -> Array:
    """Reads an output. Text takes the reference's dtype, and so its tolerance, only if no error is lost."""
    if file.table is None:
        return file.read()
    with label_errors(file.label):
        shape = text_shape(file.table, file.stated.shape, expected_shape)
        if file.stated.dtype is not None or expected_dtype is None:
            return text_values(file.table, file.stated.dtype).reshape(shape)
        if not is_integer(expected_dtype):
            values = values_printed_from(file.table, expected_dtype)
            return (text_values(file.table, None) if values is None else values).reshape(shape)
        try:
            return text_values(file.table, expected_dtype).reshape(shape)
        except InputError as error:
            raise InputError(f"{error}, which the reference is; give this file's dtype") from None


def refuse_unused(files: FilePair, tensors: Mapping[str, Array], prefix: str = "") -> None:
    """Refuses a stated dtype or shape that described neither file.

    Ignoring one would leave the user believing in a tolerance that was not applied. `prefix` starts the
    field's name in the error, as `--` does on a command line.
    """
    stated, found = files.actual.stated, [TensorType.of(tensor) for tensor in tensors.values()]
    dtypes = [tensor.dtype for tensor in found]
    if stated.dtype is not None and stated.dtype not in dtypes:
        if files.expected.table:
            message = f"actual is {found[0]}, and the reference has values that {stated.dtype} has not"
            raise InputError(message, f"{prefix}dtype")
        raise InputError(f"the files state their own dtypes: {found[0]} and {found[1]}", f"{prefix}dtype")
    if files.expected.stated.dtype is not stated.dtype and files.expected.stated.dtype != found[1].dtype:
        raise InputError(f"the reference is {found[1]}", f"{prefix}expected-dtype")
    if stated.shape not in (None, *(tensor.shape for tensor in found)):
        raise InputError(f"the files state their own shapes: {found[0]} and {found[1]}", f"{prefix}shape")


def refuse_unused_by_name(files: FilePair, prefix: str = "") -> None:
    """As `refuse_unused`, for files whose tensors are matched by name."""
    stated = files.actual.stated
    if stated.shape is not None:
        raise InputError("the files state their own shapes", f"{prefix}shape")
    if stated.dtype is not None and "npz" not in (files.actual.format, files.expected.format):
        raise InputError("the files state their own dtypes", f"{prefix}dtype")
    if files.expected.stated.dtype is not stated.dtype and files.expected.format != "npz":
        raise InputError("the file states its own dtypes", f"{prefix}expected-dtype")
