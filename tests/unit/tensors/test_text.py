import numpy as np
import pytest

import ulpwatch
from tests.server import npy
from tests.unit.tensors.samples import text
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.file_formats.base import StatedType
from ulpwatch.tensors.files import open_file
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.pairing import FilePair

CLEAN = "1.5,-2,3e2\n4,5.25,6\n"
NOISE = np.random.default_rng(1).normal(size=(4, 5))


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, **description):
        (tmp_path / "dump.TXT").write_bytes(content.encode())
        return ulpwatch.load(tmp_path / "dump.TXT", **description)

    return write_and_load


@pytest.fixture
def pair(tmp_path):
    def read(*contents, dtype=None):
        paths = [tmp_path / "actual.txt", tmp_path / "expected.txt"]
        for path, content in zip(paths, contents, strict=True):
            path.unlink(missing_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else npy(content))
        return FilePair(*(open_file(path, StatedType.parse(dtype, None), "") for path in paths)).read()

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "   ", ", ", ",\t", " ; ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n", "\n\n,,\n", " # row\n")),
        *(top + CLEAN for top in ("\ufeff", "a,b,c\n", "Output of run 3\n\nc0,c1,c2\n", "# 2 3\n", "T,,\n")),
        '"1.5","-2","3E2"\n"4","5.25","+6"',
        "Layer 3 output dump\n  1.5  -2  3e2\n  4  5.25  6",
        ",0,1,2\n0,1.5,-2,3e2\n1,4,5.25,6\n",
        "Index;a;b;c\n1;1.5;-2;3e2\n2;4;5.25;6\n",
    ],
)
def test_a_dump_as_people_save_it(load, content):
    assert load(content).tolist() == [[1.5, -2, 300], [4, 5.25, 6]]


@pytest.mark.parametrize(
    ("content", "description", "message"),
    [
        ("# top\n\n1,2\n3,x\n", {}, "line 4: 'x' is not a number"),
        ("1,2\n3\n", {}, "line 2 has 1 values, but line 1 has 2"),
        ("1,,2\n3,4,5\n", {}, "line 1: a value is missing"),
        (",1.5,2\n3,4,5\n", {}, "line 1: a value is missing"),
        ("1\t\t2\n3\t4\t\n", {}, "line 1: a value is missing"),
        *((f"{typo},2\n3,4\n", {}, "line 1: ") for typo in ("1.O", "O.5", "abc", "#N/A", "1.#INF")),
        *((f"{typo}\n3\n", {}, "line 1: ") for typo in ("1.O", "l.5", "N/A", "xxxx", "−1.5", "--1")),  # noqa: RUF001
        ("1\n#DIV/0!\n3\n", {}, "line 2: "),
        ("about 1.5\n2\n", {}, "line 1: 'about' is not a number"),
        ('""\n2\n', {}, "line 1: a value is missing"),
        ('1\n""\n2\n', {}, "line 2: a value is missing"),
        ('1,"3,000.5"\n', {}, "line 1: a quoted value holds a separator"),
        ("1\n2\ntotal\n", {}, "line 3: "),
        ("1,5;2,5\n3,5;4,5\n", {}, "line 1: '1,5' has a comma"),
        ("1,5\t2,5\n", {}, "line 1: '1,5' has a comma"),
        ("1,5 2,5\n", {}, "line 1: "),
        ("1,5\n2,05\n", {}, "line 2: '05' has a leading zero"),
        ("0,5\n-0,25\n", {}, "line 2: '-0,25' looks like a decimal comma"),
        ("bf800000\n40000000\n", {}, "line 1: 'bf800000' looks like a bit pattern"),
        ("0x3c00 0x4000\n", {}, "give their dtype"),
        ("40000000\n3e800000\n", {}, "line 2: '3e800000' is beyond the range"),
        ("0,0.5\n1,0.25\n2,0.75\n", {}, "line 1: .*like an index"),
        ("0,1,2\n0.5,0.25,0.75\n", {}, "line 1: .*like a header"),
        ("1\n9007199254740993\n", {}, "line 2: .*would lose digits"),
        ("1\n2.5\n", {"dtype": "int32"}, "line 2: '2.5' is not a value of int32"),
        ("9223372036854775808\n", {"dtype": "int64"}, "not a value of int64"),
        ("nan\n", {"dtype": "uint8"}, "not a value of uint8"),
        ("70000\n", {"dtype": "float16"}, "beyond the range of float16"),
        ("inf\n", {"dtype": "float8_e4m3fn"}, "beyond the range"),
        (CLEAN, {"shape": (3, 2)}, r"2 rows of 3 values.* not the shape \[3, 2\]"),
        ("only words\n", {}, "no line of this text"),
    ],
)
def test_what_could_be_misread_is_refused(load, content, description, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        load(content, **description)


def test_values_are_exact(load):
    assert str(load("NaN -INF Infinity -0").tolist()) == "[nan, -inf, inf, -0.0]"
    assert load("9007199254740993 18446744073709551615", dtype="uint64").tolist() == [2**53 + 1, 2**64 - 1]
    # Just above, on and just below the tie 1 + 2**-24. As float64 all three are on it.
    ties = "1.00000005960464477539062500001 1.000000059604644775390625 1.0000000596046447753906249"
    assert load(ties, dtype="float32").tolist() == [1 + 2**-23, 1, 1]


def test_shapes(load, pair):
    assert load("1\n2\n3\n4\n5\n6\n", shape=(2, 3)).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert load("1,2,3\n4,5.5,6\n").shape == (2, 3)
    assert load("0,0.5\n1,0.25\n", shape=(2, 2)).tolist() == [[0, 0.5], [1, 0.25]]
    for content in (b"1,2,3", b"1\n2\n3"):
        for shape in [(3,), (1, 3), (3, 1)]:
            assert pair(content, np.ones(shape))["actual"].shape == shape
            assert pair(np.ones(shape), content)["expected"].shape == shape
    assert pair(text(NOISE), NOISE.reshape(2, 2, 5))["actual"].shape == (2, 2, 5)
    assert pair(text(NOISE), NOISE.T)["actual"].shape == (4, 5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("style", ["%.9g", "%.17g", "%.18e"])
def test_text_takes_the_dtype_that_it_was_printed_from(pair, dtype, style):
    tensor = NOISE.astype(DTYPES[dtype])
    stated = dtype if dtype == "bfloat16" else None
    assert tensor_id(pair(text(tensor, style), tensor, dtype=stated)["actual"]) == tensor_id(tensor)
    assert tensor_id(pair(tensor, text(tensor, style), dtype=stated)["expected"]) == tensor_id(tensor)


def test_a_reference_keeps_its_digits(pair):
    narrow = NOISE.astype(np.float16)
    for actual in (narrow, text(narrow)):
        assert tensor_id(pair(actual, text(NOISE, "%.17g"), dtype="float16")["expected"]) == tensor_id(NOISE)
    assert pair(np.float16([0.1]), b"0.1")["expected"].tolist() == [0.1]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (b"1.0002", np.float16([1])),
        (b"100000001", b"100000000"),
        (b"1", b"1.4"),
        (b"100000001", np.int32([10**8])),
    ],
)
def test_a_missing_dtype_hides_no_error(pair, actual, expected):
    assert not ulpwatch.compare(**pair(actual, expected)).passed


def test_text_as_long_as_its_raw_bytes_is_still_text(tmp_path):
    content = b"1.0,2.0\n3.0,4.0\n"
    for name, wanted in {"dump": [1, 2, 3, 4], "dump.bin": np.frombuffer(content, "<f4").tolist()}.items():
        (tmp_path / name).write_bytes(content)
        assert ulpwatch.load(tmp_path / name, dtype="float32", shape=[2, 2]).ravel().tolist() == wanted
    assert ulpwatch.load(tmp_path / "dump", dtype="uint8", shape=[16]).tobytes() == content


def test_a_flat_dump_of_a_matrix_is_told_the_shape_to_give(pair):
    with pytest.raises(ulpwatch.InputError, match="--shape 2,3"):
        pair(b"1\n2\n3\n4\n5\n6\n", np.ones((2, 3)))
