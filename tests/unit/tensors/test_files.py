import hashlib
import pickle

import numpy as np
import pytest
import safetensors.numpy

import ulpwatch
from tests.server import npy
from ulpwatch.tensors.dtypes import DTYPES, bits_of
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import parse_shape

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, **description):
        path = tmp_path / f"tensor{len(list(tmp_path.iterdir()))}.DAT"
        path.write_bytes(content)
        return ulpwatch.load(path, **description)

    return write_and_load


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_loads_alike_from_every_format(load, name):
    tensor = VALUES.astype(DTYPES[name])
    files = [tensor.tobytes(), npy(tensor), npy(np.asfortranarray(tensor))]
    if name != "complex128" and bits_of(tensor.dtype) >= 8:
        files.append(safetensors.numpy.save({"x": tensor}))
    assert {tensor_id(load(content, dtype=name, shape=(3, 4))) for content in files} == {tensor_id(tensor)}


@pytest.mark.parametrize(
    "tensor", [VALUES.astype(">f4"), VALUES[1, 1, ...], VALUES[:0]], ids=["big-endian", "0-d", "empty"]
)
def test_unusual_npy_files_load(load, tensor):
    native = tensor.astype(np.float32)
    assert tensor_id(load(npy(tensor))) == tensor_id(native)
    assert ulpwatch.compare(load(npy(tensor)), native, [{"rule": "exact"}]).passed


def test_the_id_is_pinned():
    assert tensor_id(VALUES) == hashlib.sha256(b"float32 3,4\n" + VALUES.astype("<f4").tobytes()).hexdigest()


@pytest.mark.parametrize(
    ("content", "description", "message"),
    [
        (npy(VALUES)[:-5], {}, r"truncated: float32 \[3, 4\] takes 48 bytes, but it holds 43"),
        (npy(VALUES)[:30], {}, "header is truncated"),
        (npy(VALUES) * 2, {}, "too long"),
        (npy(VALUES).replace(b"(3, 4), }   ", b"(-3, -4), } "), {}, "negative size"),
        (npy(np.array([{}], object)), {}, "pickled"),
        (npy(np.zeros(1, "datetime64[s]")), {}, "unknown dtype"),
        (npy(np.zeros(2, "f4,i4")), {}, "records"),
        (npy(VALUES.astype(DTYPES["bfloat16"])), {}, "--dtype .bfloat16"),
        (npy(VALUES.astype(DTYPES["float8_e5m2"])), {"dtype": "bfloat16"}, "1-byte dtype"),
        (npy(VALUES.astype(DTYPES["float8_e5m2"])), {"dtype": "float8_e4m3fn"}, "--dtype .float8_e5m2"),
        (npy(np.array("note")), {}, "holds strings"),
        (pickle.dumps(VALUES), {}, "pickle"),
        (safetensors.numpy.save({"x": VALUES})[:-1], {}, "truncated or damaged"),
        (safetensors.numpy.save({"x": VALUES})[:20], {}, "truncated or damaged"),
        (safetensors.numpy.save({"x": VALUES, "y": VALUES}), {"name": "z"}, "unknown tensor 'z'.*x, y"),
        (safetensors.numpy.save({}), {}, "no tensors"),
        (npy(VALUES), {"name": "x"}, "has no names"),
        (VALUES.tobytes(), {"dtype": "float32"}, "give both dtype and shape"),
        (VALUES.tobytes(), {"dtype": "float32", "shape": [2**40]}, "truncated"),
        (VALUES.tobytes(), {"dtype": "float33", "shape": [12]}, "unknown dtype 'float33'"),
        (b"", {}, "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(load, content, description, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        load(content, **description)


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(ulpwatch.InputError, match="No such file"):
        ulpwatch.load(tmp_path / "absent.npy")


@pytest.mark.parametrize("text", ["3,4", "3x4", "3 X 4", "(3, 4)", "[3,4]", "3,4,"])
def test_shapes_are_read_as_people_type_them(text):
    assert parse_shape(text) == (3, 4)
