"""PyTorch's and Triton's assertions, recorded."""

import warnings
from importlib.util import find_spec

import numpy as np
import pytest

from tests.conftest import need
from tests.unit.assertions.recording import record, recording


@pytest.fixture(scope="module")
def torch():
    need(find_spec("torch"), "this test needs PyTorch: make oracles")
    import torch

    return torch


def tolerance(recorded):
    return tuple(recorded.report["checks"][0]["params"].values())


def test_the_tolerance_is_pytorchs(torch):
    from torch.testing._comparison import assert_close

    x = torch.ones(3)
    for actual, expected, keywords, applied in [
        (x, x, {}, (1.3e-6, 1e-5, False)),
        (x.bfloat16(), x.bfloat16() + 1, {}, (1.6e-2, 1e-5, False)),
        (x.double(), x.half(), {"check_dtype": False}, (1e-3, 1e-5, False)),
        (x.long(), x.long(), {}, (0, 0, False)),
        (x, x * torch.nan, {"rtol": 0.5, "atol": 2, "equal_nan": True}, (0.5, 2, True)),
        (np.float32(1), np.float32(1), {}, (1e-7, 1e-7, False)),
        (x.numpy(), x.numpy(), {}, (1.3e-6, 1e-5, False)),
        ([1.0, 2.0], [1.0, 2.1], {}, (1e-7, 1e-7, False)),
    ]:
        assert tolerance(record(assert_close, actual, expected, **keywords)) == applied
    with pytest.warns(FutureWarning) as warned:
        recorded = record(torch.testing.assert_allclose, x, x)
    assert (tolerance(recorded), len(warned)) == ((1e-4, 1e-5, True), 2)
    assert recorded.kept[0].site.file.endswith("recording.py")
    parts = record(assert_close, {"a": x, "b": (x.half(), None)}, {"a": x, "b": (x.half(), None)}).report[
        "parts"
    ]
    assert {name: part["checks"][0]["params"]["rtol"] for name, part in parts.items()} == {
        "a": 1.3e-6,
        "b.0": 1e-3,
    }


def test_every_kind_of_tensor(torch):
    x = torch.arange(6.0).reshape(2, 3)
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.quantize_per_tensor(x, 0.5, 0, torch.qint8)
        kinds = [x.to_sparse(), x.to_sparse_csr(), quantised, (x * 1j).conj(), x.T, x > 2, x[0, 1]]
        kinds += [torch.nn.Parameter(x) * 1, x.to(torch.float8_e4m3fn)]
    for tensor in kinds:
        with warnings.catch_warnings(action="error"):
            assert (
                record(torch.testing.assert_close, tensor, tensor).report["stats"]["count"] == tensor.numel()
            )
    assert record(torch.testing.assert_close, x.to("meta"), x.to("meta")).audit is None
    assert record(torch.testing.assert_close, x, x.double()).report["findings"][0]["cause"] == "assertion"
    assert "shapes differ" in record(torch.testing.assert_close, x, x[0, 0]).cases[0]["message"]
    assert record(np.testing.assert_allclose, x.clone(), x + 1).report["stats"]["max_abs"] == 1


def test_recording_leaves_no_trace_in_the_test(torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    def run():
        x = torch.ones(3)
        with Counting() as mode:
            torch.testing.assert_close(x, x)
        # After `x.numpy()`, this would raise.
        x.resize_(100)
        shared = torch.ones(3)._lazy_clone()
        torch.testing.assert_close(shared, shared)
        return mode.calls, torch._C._is_cow_tensor(shared), torch.get_rng_state().tolist()

    before = run()
    with recording() as recorded:
        assert run() == before
    assert [case["report"]["status"] for case in recorded.cases] == ["passed"] * 2


def test_tritons_assertion(torch):
    need(find_spec("triton"), "this test needs Triton: make oracles")
    from triton.testing import assert_close

    x, asked = torch.ones(3, dtype=torch.bfloat16), []
    recorded = record(assert_close, x, x)
    assert (tolerance(recorded), recorded.report["dtype"]) == ((0, 1e-2, True), "bfloat16")
    assert tolerance(record(assert_close, torch.nan, torch.nan, 0.5, 0.25)) == (0.25, 0.5, False)
    assert tolerance(record(assert_close, x, x, atol=lambda dtype: asked.append(dtype) or 3)) == (0, 3, True)
    # Once alone, and once recorded.
    assert asked == [torch.bfloat16] * 2


def test_an_assertion_inside_a_compiled_function(torch):
    def doubled(x):
        torch.testing.assert_close(2 * x, x + x)
        return 2 * x

    with recording() as recorded:
        assert torch.compile(doubled, backend="eager")(torch.ones(1)).item() == 2
    assert recorded.report["status"] == "passed"
