"""Files with random damage, and .gguf files, which need the gguf package."""

import contextlib

import numpy as np
import pytest

import ulpwatch
from tests.unit.tensors import test_file_formats as quick
from tests.unit.tensors.samples import WRITERS, gguf, gguf_package
from tests.unit.tensors.test_file_formats import MANY, VALUES
from ulpwatch.tensors.file_formats import base
from ulpwatch.tensors.identity import tensor_id

write = quick.write


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
def test_gguf_gives_the_same_id_and_report(write, dtype):
    quick.test_every_format_gives_the_same_id_and_report(write, "x.gguf", dtype)


def test_gguf_tensors_load_by_name(write):
    quick.assert_loads_by_name(write, gguf, mapped=True)


def test_a_truncated_gguf_is_refused(write):
    quick.test_a_truncated_file_is_refused(write, "x.gguf")


def test_a_gguf_of_too_many_tensors_is_refused(write, monkeypatch):
    monkeypatch.setattr(base, "MAX_TENSORS_PER_FILE", 1)
    with pytest.raises(ulpwatch.InputError, match="more tensors than the limit"):
        ulpwatch.load(write(gguf(a=VALUES, b=VALUES)))


def test_quantised_tensors_are_dequantised(write):
    package = gguf_package()
    kind = package.GGMLQuantizationType.Q8_0
    loaded = ulpwatch.load(write(gguf("Q8_0", w=VALUES)))
    assert tensor_id(loaded) == tensor_id(package.dequantize(package.quantize(VALUES, kind), kind))
    assert np.abs(loaded - VALUES).max() < 0.5


def mutations(content):
    stream = np.random.default_rng(len(content))
    for _ in range(400):
        mutated = bytearray(content)
        for place in stream.integers(len(content), size=stream.integers(1, 4)):
            mutated[place] = stream.choice([0, 255, stream.integers(256), stream.integers(32, 127)])
        yield bytes(mutated)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
@pytest.mark.parametrize("name", [*WRITERS, "quantised.gguf"])
def test_a_mutated_file_is_read_or_refused(write, name):
    content = WRITERS[name](VALUES[:2, :2]) if name in WRITERS else gguf("Q4_0", x=VALUES)
    for mutated in mutations(content):
        with contextlib.suppress(ulpwatch.InputError):
            assert isinstance(ulpwatch.load(write(mutated, name)), np.ndarray)


@pytest.mark.parametrize("kind", ["npz", "compressed"])
def test_a_mutated_npz_is_never_misread(write, kind):
    tensors = {"a": VALUES[0, :4], "b": VALUES[1, :4]}
    for mutated in mutations(MANY[kind](**tensors)):
        with contextlib.suppress(ulpwatch.InputError):
            loaded = ulpwatch.load(write(mutated, "x.npz"))
            assert {n: x.tolist() for n, x in loaded.items()} == {n: x.tolist() for n, x in tensors.items()}
