import io
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import ulpwatch
from tests.server import npy
from tests.unit.tensors.samples import WRITERS, npz
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.file_formats import base
from ulpwatch.tensors.file_formats.base import StatedType
from ulpwatch.tensors.files import open_file
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.pairing import FilePair

VALUES = np.random.default_rng(5).normal(0, 20, (3, 32)).astype(np.float32)
MANY = {
    "npz": npz,
    "compressed": lambda **tensors: npz(np.savez_compressed, **tensors),
    "safetensors": lambda **tensors: safetensors.numpy.save(tensors),
}
# tests/slow/test_file_formats.py has the cases that need the gguf package.
NAMES = [name for name in WRITERS if name != "x.gguf"]


@pytest.fixture
def write(tmp_path):
    def write(content, name="tensor"):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def is_mapped(array):
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and is_mapped(array.base))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_id_and_report(write, name, dtype):
    actual, expected = VALUES.astype(DTYPES[dtype]), (VALUES * 1.03).astype(DTYPES[dtype])
    paths = [write(WRITERS[name](x), f"{n}{name}") for n, x in enumerate((actual, expected))]
    assert tensor_id(ulpwatch.load(paths[0], dtype=dtype, shape=(3, 32))) == tensor_id(actual)
    found = FilePair(*(open_file(path, StatedType.parse(dtype, (3, 32)), "") for path in paths)).read()
    assert ulpwatch.compare(**found).to_dict() == ulpwatch.compare(actual, expected).to_dict()


@pytest.mark.parametrize("kind", MANY)
def test_many_tensors_load_by_name(write, kind):
    assert_loads_by_name(write, MANY[kind], mapped=kind != "compressed")


def assert_loads_by_name(write, save, mapped):
    tensors = {"a": VALUES, "blk.0/b": np.arange(24, dtype=np.int16).reshape(2, 3, 4)}
    path = write(save(**tensors))
    loaded = ulpwatch.load(path)
    assert {name: tensor_id(x) for name, x in loaded.items()} == {n: tensor_id(x) for n, x in tensors.items()}
    assert all(is_mapped(x) == mapped and not x.flags.writeable for x in loaded.values())
    assert tensor_id(ulpwatch.load(path, name="a")) == tensor_id(VALUES)


def test_a_large_compressed_member_is_mapped(write):
    loaded = ulpwatch.load(write(npz(np.savez_compressed, x=np.ones(2**22, np.float32))))
    assert is_mapped(loaded)
    assert loaded.sum() == 2**22


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_oddities_of_npy_inside_npz(write, save):
    odd = {"big": VALUES.astype(">f4"), "scalar": VALUES[0, 0], "small": VALUES.astype(DTYPES["float8_e5m2"])}
    path = write(npz(save, **odd))
    with pytest.raises(ulpwatch.InputError, match=r"tensor 'small'.*--dtype"):
        ulpwatch.load(path)
    for name, tensor in ulpwatch.load(path, dtype="float8_e5m2").items():
        assert tensor_id(tensor) == tensor_id(np.asarray(odd[name]))


def test_gguf_without_its_package(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ulpwatch.InputError, match="pip install gguf"):
        ulpwatch.load(write(b"GGUF\3\0\0\0"))


def test_pickles_are_refused_with_advice(write):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", b"")  # as torch.save writes it
    for path in (write(buffer.getvalue()), write(b"(lp0\nI1\na.", "old.PKL")):
        with pytest.raises(ulpwatch.InputError, match=r"never loaded.*save_file"):
            open_file(path, StatedType(), "", is_upload=True)
    with pytest.raises(ulpwatch.InputError, match="pickled"):
        ulpwatch.load(write(npz(x=np.array([{}], object))))


def test_limits_are_checked_before_unpacking(write, monkeypatch):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy(VALUES))
        archive.infolist()[0].file_size = 2**40
    with pytest.raises(ulpwatch.InputError, match="past the limit of 4,294,967,296"):
        ulpwatch.load(write(buffer.getvalue()))
    monkeypatch.setattr(base, "MAX_TENSORS_PER_FILE", 1)
    for save in MANY.values():
        with pytest.raises(ulpwatch.InputError, match="more tensors than the limit"):
            ulpwatch.load(write(save(a=VALUES, b=VALUES)))


@pytest.mark.parametrize("content", [b"GGUF", b"PK\3\4", b"1,2\n"])
def test_raw_bytes_may_look_like_anything(write, content):
    assert ulpwatch.load(write(content), dtype="uint8", shape=[4]).tobytes() == content


@pytest.mark.parametrize("name", [name for name in NAMES if not name.lower().endswith(("csv", "txt"))])
def test_a_truncated_file_is_refused(write, name):
    content = WRITERS[name](VALUES[:1, :8])
    for length in range(len(content)):
        with pytest.raises(ulpwatch.InputError):
            ulpwatch.load(write(content[:length], name), dtype="float32", shape=(1, 8))


def test_raw_bytes_under_a_hex_dumps_name_are_raw(write):
    path = write(VALUES.tobytes(), "x.mem")
    np.testing.assert_array_equal(ulpwatch.load(path, dtype="float32", shape=VALUES.shape), VALUES)
    assert ulpwatch.load(write(b"40400000\n", "x.mem"), dtype="float32", shape=[]).tolist() == 3


def test_a_heading_above_bit_patterns_gets_advice(write):
    with pytest.raises(ulpwatch.InputError, match="start each heading with #"):
        ulpwatch.load(write(b"out\n0x40400000\n", "x.csv"), dtype="float32")


def test_a_npy_header_from_python_2(write):
    content = npy(VALUES).replace(b"(3, 32), }  ", b"(3L, 32L), }")
    assert b"32L" in content
    np.testing.assert_array_equal(ulpwatch.load(write(content)), VALUES)
    with pytest.raises(ulpwatch.InputError, match="pickled"):
        ulpwatch.load(write(content.replace(b"<f4", b"|O8")))


@pytest.mark.parametrize(
    ("text", "name", "dtype", "values"),
    [
        ("40400000\n41200000\n", "x.hex", "float32", [3, 10]),
        (
            "\ufeff// a\r\n@10\r\n4040_0000 /* b\n */ 0\r\n@12 BF800000\r\n\r\n",
            "x.MEM",
            "float32",
            [3, 0, -1],
        ),
        ("# title\n0x3F80, 0x4000,\n0xc000, 0x0,\n", "x.txt", "bfloat16", [[1, 2], [-2, 0]]),
        ("ff 1 80", "x.hex", "int8", [-1, 1, -128]),
        ("a 1ff", "x.hex", "int32", [10, 511]),
        ("0ff fff", "x.hex", "uint16", [255, 4095]),
        ('"0x3c00","0"\n', "x.csv", "float16", [1, 0]),
        ("40400000\n1\n", "x.hex", "float32", [3, 2.0**-149]),
        ("2 f", "x.hex", "float4_e2m1fn", [1, -6]),
    ],
)
def test_a_hex_dump_holds_bits(write, text, name, dtype, values):
    assert ulpwatch.load(write(text.encode(), name), dtype=dtype).tolist() == values


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("40400000", {"dtype": None}, "give their dtype"),
        ("40400000\nxxxxxxxx", {}, "line 2: 'xxxxxxxx' has unknown bits"),
        ("0\n@4 0", {}, "line 2: the address @4 skips"),
        ("4040000040400000", {}, "more than the 8 digits of float32"),
        ("00 00 40 40", {}, "its words have 2 digits, but float32 has 8"),
        ("01 00 00 00", {"dtype": "int32"}, "its words have 2 digits"),
        # As Icarus Verilog writes registers of 24 bits, of 19 and of 16.
        ("// 0x00000000\nffffff\n000005\n", {"dtype": "int32"}, "its words have 6 digits"),
        ("20200\n1fc00\n", {}, "its words have 5 digits"),
        ("ffff\nfffe\n", {"dtype": "int32"}, "its words have 4 digits"),
        ("40400000\n4040", {}, "'4040' has fewer digits"),
        ("a b\n40400000 00000000\n", {}, "'a' has fewer digits"),
        ("0x10, 25", {"dtype": "int32"}, "'25' lacks the 0x"),
        ("1,2\n3,,4", {"dtype": "uint8"}, "line 2: a value is missing"),
        ("1\n#N/A\n", {"dtype": "uint8"}, "line 2: '#n/a' is not a word"),
        ("1 /* 2", {"dtype": "uint8"}, "not closed"),
        ("1 2", {"dtype": "bool"}, "no values of bool"),
        (":0400000000004040", {}, "Intel HEX"),
        ("1.5", {}, "line 1: '1.5' is not a word of hex digits"),
        ("// nothing", {}, "holds no words"),
        ("40400000", {"shape": [2]}, "1 words, which are not the shape"),
    ],
)
def test_a_hex_dump_that_might_be_misread_is_refused(write, text, options, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        ulpwatch.load(write(text.encode(), "x.hex"), **{"dtype": "float32", **options})
