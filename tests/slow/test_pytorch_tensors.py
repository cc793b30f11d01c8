"""PyTorch's tensors, default tolerances and files."""

import sys

import numpy as np
import pytest

import ulpwatch
from tests.unit.ops.quantised import MX, mx_inputs, mx_kernel, packed
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import DTYPES, bits_of, widen


@pytest.mark.parametrize("name", [name for name, dtype in DTYPES.items() if bits_of(dtype) >= 8])
def test_dlpack_brings_every_dtype_with_its_strides(torch, name):
    values = np.array([[0 if name != "float8_e8m0fnu" else 8, 1, 2], [3, 4, 6]])
    array = as_array(torch.tensor(values).to(getattr(torch, name)).T)
    assert array.dtype == DTYPES[name]
    np.testing.assert_array_equal(widen(array), widen(values.T.astype(DTYPES[name])))


def test_pending_gradients_conjugations_and_negations_are_resolved(torch):
    conjugate = torch.tensor([1 + 2j], requires_grad=True).conj()
    ulpwatch.assert_close(conjugate, np.array([1 - 2j]))
    ulpwatch.assert_close(conjugate.imag, np.array([-2.0]))


@pytest.mark.parametrize("name", ["float64", "float32", "float16", "bfloat16", "complex64", "complex128"])
def test_allclose_defaults_reject_what_pytorch_rejects(torch, name):
    dtype = getattr(torch, name)
    generator = torch.Generator().manual_seed(1)
    exponents = torch.rand(2, 400, generator=generator, dtype=torch.float64)
    expected = (10 ** (6 * exponents[0] - 4)).to(dtype)
    actual = (expected * (1 + 10 ** (-9 * exponents[1]))).to(dtype)
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    rejected = ~torch.isclose(actual.to(torch.complex128), expected.to(torch.complex128), rtol, atol)
    assert 0 < rejected.sum() < 400
    assert ulpwatch.compare(actual, expected).checks[0].failures == rejected.sum()


@pytest.mark.skipif(sys.platform != "linux", reason="the mode is undone on Linux only")
@pytest.mark.parametrize("size", [9, 2**22])
def test_a_thread_that_flushes_subnormals_still_tells_them_from_zero(torch, size):
    tiny = np.full(size, 1e-40, np.float32)
    torch.set_flush_denormal(True)
    try:
        report = ulpwatch.compare(np.zeros_like(tiny), tiny, [{"rule": "exact"}])
        still_flushing = tiny[0] * np.float32(1) == 0
    finally:
        torch.set_flush_denormal(False)
    assert (report.checks[0].failures, still_flushing) == (size, True)


def test_a_tensor_that_only_wraps_others_is_refused(torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), options=None):
            return args[0]

    with pytest.raises(ulpwatch.InputError, match="no memory of its own"):
        ulpwatch.compare(torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), np.zeros(4))


def test_every_stream_of_the_tensors_own_device_ends_before_it_is_copied(torch, monkeypatch):
    memory = torch.zeros(3)

    class OnSecondGpu(torch.Tensor):
        device = torch.device("cuda", 1)

        def cpu(self):
            return self.as_subclass(torch.Tensor).clone()

    # A kernel on a side stream writes its result only when its device is waited for.
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: memory.fill_(device.index))
    assert as_array(memory.as_subclass(OnSecondGpu)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("params", [{}, {"b_pack_axis": "k"}])
def test_a_contiguous_float4_b_is_unpacked_along_k(torch, params):
    x = mx_inputs(np.random.default_rng(0), m=4, k=64, n=8)
    pairs = {name: torch.from_numpy(packed(x[name], axis)) for name, axis in (("a", 1), ("b", 0))}
    inputs = x | {name: data.view(torch.float4_e2m1fn_x2) for name, data in pairs.items()}
    ulpwatch.assert_op("scaled_matmul", inputs, mx_kernel(**x), MX | params)
    ulpwatch.assert_kernel(lambda *_: mx_kernel(**x), "scaled_matmul", inputs, MX | params)
    with pytest.raises(ulpwatch.InputError, match="unless a_pack_axis or b_pack_axis"):
        ulpwatch.verify("scaled_matmul", inputs, mx_kernel(**x), MX | {"b_pack_axis": "n"})
