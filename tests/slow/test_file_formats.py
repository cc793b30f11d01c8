"""Files with random damage, and the formats whose tests need gguf, PyTorch or ONNX."""

import contextlib
import math
import zipfile

import numpy as np
import pytest

import ulpwatch
from tests.conftest import oracle
from tests.unit.tensors import test_file_formats as quick
from tests.unit.tensors.samples import WRITERS, gguf, gguf_package
from tests.unit.tensors.test_file_formats import MANY, VALUES
from ulpwatch.tensors.dtypes import DTYPES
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


@pytest.mark.parametrize("is_archive", [True, False])
def test_what_torch_saves_is_read(torch, tmp_path, is_archive):
    x, path = torch.randn(3, 4).bfloat16(), tmp_path / "x.pt"
    torch.save(x.T, path, _use_new_zipfile_serialization=is_archive)
    assert ulpwatch.compare(ulpwatch.load(path), x.T, [{"rule": "exact"}]).to_dict()["dtype"] == "bfloat16"
    saved = {"model": {"w": torch.nn.Parameter(x), "rows": [x[1]]}, "epoch": 3}
    torch.save(saved, path, _use_new_zipfile_serialization=is_archive)
    loaded = {name: values.tolist() for name, values in ulpwatch.load(path).items()}
    assert loaded == {"model.w": x.tolist(), "model.rows.0": x[1].tolist()}
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ulpwatch.InputError, match="truncated or damaged"):
        ulpwatch.load(path)


def test_a_pt_file_whose_data_is_damaged_or_absent_is_refused(torch, tmp_path):
    x, path, short = torch.arange(6.0), tmp_path / "x.pt", tmp_path / "short.pt"
    torch.save(x, path)
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(short, "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 8 if "/data/" in name else None])
    path.write_bytes(path.read_bytes().replace(np.float32(5).tobytes(), np.float32(7).tobytes()))
    with torch.serialization.skip_data():
        torch.save(x, tmp_path / "absent.pt")
    for file in (path, short, tmp_path / "absent.pt"):
        with pytest.raises(ulpwatch.InputError, match="damaged"):
            ulpwatch.load(file)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_gpus_checkpoint_is_read_whatever_else_it_holds(torch, tmp_path, monkeypatch):
    x, path = torch.eye(2), tmp_path / "x.pt"
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
    torch.save({"x": x.to(torch.float8_e4m3fn), "sparse": x.to_sparse_csr()}, path)
    assert ulpwatch.load(path, name="x").tolist() == x.tolist()
    torch.save(x, path, pickle_protocol=5)
    with pytest.raises(ulpwatch.InputError, match="pickle_protocol"):
        ulpwatch.load(path)


def test_a_pt_file_runs_no_code_and_takes_no_more_memory_than_the_limit(torch, tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    nested = []
    for _ in range(25):
        nested = [nested, nested]
    for saved, message in [
        ({"x": torch.ones(2), "y": Touching()}, "never loaded, because that can run code"),
        (torch.ones(1).expand(2**20, 2**20), "past the limit"),
        (nested, "more than 100,000 values"),
        ({"epoch": 3}, "holds no tensors"),
    ]:
        torch.save(saved, tmp_path / "x.pt")
        with pytest.raises(ulpwatch.InputError, match=message):
            ulpwatch.load(tmp_path / "x.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("shape", [(2, 6), (3,), (), (0, 2)])
@pytest.mark.parametrize("is_raw", [True, False])
def test_onnx_tensors_of_every_dtype(tmp_path, shape, is_raw):
    onnx = oracle("onnx")
    for name, dtype in DTYPES.items():
        if "float6" in name and name != "float64":
            continue
        values = np.linspace(-300 if "e8m0" not in name else 0.5, 300, math.prod(shape)).reshape(shape)
        values = values.astype(np.int64).astype(dtype) if "int" in name else values.astype(dtype)
        tensor = onnx.numpy_helper.from_array(values, "x")
        if not is_raw:
            tensor = onnx.helper.make_tensor("x", tensor.data_type, shape, values.ravel())
        onnx.save_tensor(tensor, tmp_path / "x.pb")
        loaded, wanted = ulpwatch.load(tmp_path / "x.pb"), onnx.numpy_helper.to_array(tensor)
        assert (loaded.dtype, str(loaded.tolist())) == (dtype, str(wanted.tolist()))


def test_other_onnx_messages_are_refused(tmp_path):
    onnx = oracle("onnx")
    tensor = onnx.numpy_helper.from_array(np.ones(9, np.float32), "x")
    whole, model = tensor.SerializeToString(), onnx.helper.make_model(onnx.GraphProto(), producer_name="a")
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    for content, message in [
        (whole[:-3], "truncated or damaged"),
        (model.SerializeToString(), "not an ONNX tensor"),
        (onnx.TensorProto(data_type=6, dims=[1], float_data=[1]).SerializeToString(), "holds 0"),
        (onnx.TensorProto(data_type=21, dims=[2], raw_data=b"\1\2").SerializeToString(), "too long"),
        (tensor.SerializeToString(), "in another file"),
        (onnx.numpy_helper.from_array(np.array(["a"], object)).SerializeToString(), "data type 8"),
    ]:
        (tmp_path / "x.pb").write_bytes(content)
        with pytest.raises(ulpwatch.InputError, match=message):
            ulpwatch.load(tmp_path / "x.pb")
