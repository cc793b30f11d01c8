"""float4, float6 and e8m0 against gfloat, torchao and PyTorch."""

import numpy as np
import pytest

import ulpwatch
from tests.conftest import oracle
from ulpwatch.tensors.convert import as_array, as_torch
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, widen
from ulpwatch.tensors.files import as_file
from ulpwatch.tensors.rounding import round_to

GFLOAT_NAMES = {
    "float4_e2m1fn": "ocp_e2m1",
    "float6_e2m3fn": "ocp_e2m3",
    "float6_e3m2fn": "ocp_e3m2",
    "float8_e8m0fnu": "ocp_e8m0",
}


@pytest.mark.parametrize("name", GFLOAT_NAMES)
def test_every_code_and_every_tie_is_as_in_gfloat(name):
    gfloat, dtype = oracle("gfloat"), DTYPES[name]
    info, form = getattr(oracle("gfloat.formats"), f"format_info_{GFLOAT_NAMES[name]}"), FORMATS[dtype]
    codes = np.arange(2**info.k, dtype=np.uint8)
    values = np.array([gfloat.decode_float(info, code).fval for code in codes.tolist()])
    np.testing.assert_array_equal(widen(codes.view(dtype)), values)
    assert (form.bits, form.largest, form.has_nan) == (info.k, info.max, info.num_nans > 0)

    ordered = np.unique(values[np.isfinite(values)])
    ties = (ordered[1:] + ordered[:-1]) / 2
    beyond = [1.1 * info.max, 4 * info.max, np.inf]
    given = np.concatenate([ordered, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    mode = gfloat.RoundMode.TiesToEven if form.is_signed else gfloat.RoundMode.TiesToAway
    wanted = [gfloat.round_float(info, x, mode, sat=True) for x in given.tolist()]
    np.testing.assert_array_equal(widen(round_to(given, dtype)), wanted)


def test_e8m0_rounds_as_pytorch_does(torch):
    given = np.append(np.outer(2.0 ** np.arange(-126, 127), [1, 1.49, 1.5, 1.51]), 0)
    theirs = torch.tensor(given, dtype=torch.float32).to(torch.float8_e8m0fnu)
    assert as_array(theirs).tobytes() == round_to(given, DTYPES["float8_e8m0fnu"]).tobytes()


@pytest.fixture
def every_byte(torch):
    """A packed tensor, and its values as torchao reads them."""
    kernels = oracle("torchao.prototype.mx_formats.kernels")
    data = torch.arange(256, dtype=torch.uint8).reshape(16, 16)
    return data.view(torch.float4_e2m1fn_x2), kernels.f4_unpacked_to_f32(kernels.unpack_uint4(data)).numpy()


def test_packed_float4_is_read_as_torchao_reads_it(every_byte):
    packed, values = every_byte
    views = [
        (packed, values),
        (packed.t(), values.T),
        (packed[::2, 1:3], values[::2, 2:6]),
        (packed[:1].t(), values[:1].T),
        (packed[:, :1].contiguous(), values[:, :2]),
        (packed[:, :1].contiguous().t(), values[:, :2].T),
        (packed.t().expand(3, 16, 16), np.broadcast_to(values.T, (3, 32, 16))),
        (packed[3, 5], values[3, 10:12]),
        (packed[:0], values[:0]),
    ]
    for view, wanted in views:
        np.testing.assert_array_equal(widen(as_array(view)), wanted.astype(np.float64), strict=True)
    with pytest.raises(ulpwatch.InputError, match=r"stride is 1, but the strides are \[16, 2\]"):
        as_array(packed[:, ::2])


def test_float4_goes_back_to_pytorch_and_through_its_files(torch, every_byte, tmp_path):
    packed, values = every_byte
    safetensors = oracle("safetensors.torch")
    for back in (as_torch(as_array(packed.t())), as_torch(as_array(packed.t()).copy(), like=packed.t())):
        assert torch.equal(back.view(torch.uint8), packed.t().view(torch.uint8))
    safetensors.save_file({"w": packed}, tmp_path / "theirs")
    np.testing.assert_array_equal(widen(ulpwatch.load(tmp_path / "theirs")), values)
    (tmp_path / "ours").write_bytes(as_file("w", as_array(packed))[1])
    assert torch.equal(
        safetensors.load_file(tmp_path / "ours")["w"].view(torch.uint8), packed.view(torch.uint8)
    )


def test_pytorchs_int4_holds_one_element_in_each_byte(torch):
    values = torch.tensor([[-8, 7], [-1, 2]], dtype=torch.int8)
    array = as_array(values.view(torch.int4).t())
    assert (array.dtype.name, array.tolist()) == ("int4", values.t().tolist())
    assert ulpwatch.verify_kernel(lambda x: -x.view(torch.int8), "neg", {"x": values.view(torch.int4)}).passed
    with pytest.raises(ulpwatch.InputError, match="0xf8 is not one uint4"):
        as_array(values.view(torch.uint4))
