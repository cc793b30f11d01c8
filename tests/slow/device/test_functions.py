"""A PyTorch reference is traced on the device that holds its inputs."""

import copy

import numpy as np
import pytest

import ulpwatch


def on_cpu(function, gpu):
    """A kernel whose arithmetic is the CPU's, whatever the device."""

    def kernel(**tensors):
        outputs = function(**{name: x.cpu() for name, x in tensors.items()})
        return tuple(map(gpu, outputs)) if isinstance(outputs, tuple) else gpu(outputs)

    return kernel


def problems(torch):
    functional, normal = torch.nn.functional, torch.randn
    torch.manual_seed(0)
    outside, x, w = normal(24, 24), normal(20, 24), normal(24, 24)

    def in_place(x):
        y = x.clone()
        y[:, ::2] *= 2
        y[3] = x[0, :12].repeat(2)
        return y.add_(torch.arange(24, device=x.device))

    def routed(x, w):
        weights, experts = (x @ w).softmax(-1).topk(2)
        return torch.zeros_like(x).scatter_add(1, experts, weights), experts

    return {
        "attention": (
            lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            {name: normal(1, 2, 12, 8) for name in "qkv"},
        ),
        "loss": (lambda x, y: functional.cross_entropy(x, y), {"x": x, "y": torch.randint(24, (20,))}),
        "convolution": (
            lambda x, w: functional.max_pool2d(functional.conv2d(x, w), 2).relu(),
            {"x": normal(2, 3, 8, 8), "w": normal(4, 3, 3, 3)},
        ),
        "embedding": (
            lambda w, i: functional.embedding(i, w) * w[i],
            {"w": w, "i": torch.randint(24, (30,))},
        ),
        "in place": (in_place, {"x": x}),
        "outside": (lambda x: (x @ outside).sum(), {"x": x}),
        "ties": (routed, {"x": x.bfloat16(), "w": w.bfloat16()}),
    }


@pytest.mark.parametrize(
    "name", ["attention", "loss", "convolution", "embedding", "in place", "outside", "ties"]
)
def test_a_function_and_its_gradients_pass_as_on_the_cpu(gpu, torch, name):
    function, inputs = problems(torch)[name]
    backward = name not in ("attention", "ties")
    assert gpu.assert_agrees(
        ulpwatch.verify_kernel, on_cpu(function, gpu), function, gpu(inputs), backward=backward
    )


@pytest.mark.parametrize(
    "fault", [lambda y: y * (1 + 1e-4), lambda y: y.roll(1, 0), lambda y: y.half().float()]
)
def test_a_fault_fails_on_the_device_itself(gpu, torch, fault):
    x = torch.randn(32, 32)
    actual = gpu(fault((x @ x).tanh()))
    assert gpu.assert_agrees(ulpwatch.verify, lambda x: (x @ x).tanh(), {"x": gpu(x)}, actual).failed


def test_a_failure_gets_the_cause_that_the_cpu_finds(gpu, torch):
    def norm(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3)

    x = torch.randn(16, 32) / 30
    arguments = norm, {"x": gpu(x)}, gpu(x * torch.rsqrt(x.square().mean(-1, keepdim=True)))
    report = ulpwatch.verify(*arguments)
    assert report.failed
    assert report.findings == ulpwatch.verify(*arguments, reference_device="cpu").findings


def test_what_comes_back_does_not_grow_with_the_tensors(gpu, simulated, torch):
    downloaded = []
    for rows in (256, 512):
        simulated.downloaded, x = 0, gpu(torch.randn(rows, 256))
        assert ulpwatch.verify_kernel(lambda x: x * x, lambda x: x * x, {"x": x})
        downloaded.append(simulated.downloaded)
    assert downloaded[1] < downloaded[0] + 2**16


def test_an_index_that_noise_takes_out_of_range_never_reaches_the_device(gpu, torch, caplog):
    def looked_up(x, table):
        return table[(x / 11 * 11).floor().long()]

    inputs = {"x": torch.full((64,), 7.9999995), "table": torch.arange(8.0)}
    assert ulpwatch.verify(looked_up, gpu(inputs), gpu(torch.full((64,), 7.0)))
    assert "IndexError" in caplog.text


@pytest.mark.parametrize("name", ["gather", "index_select", "embedding", "take", "index_add"])
def test_a_bad_index_raises_what_it_raises_on_the_cpu(gpu, torch, name):
    function = {
        "gather": lambda x, i: x.gather(0, i[:, None]),
        "index_select": lambda x, i: x.index_select(0, i),
        "embedding": lambda x, i: torch.nn.functional.embedding(i, x),
        "take": lambda x, i: x.take(i),
        "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    }[name]
    inputs = gpu({"x": torch.ones(4, 1), "i": torch.tensor([4])})
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        ulpwatch.verify(function, inputs, gpu(torch.ones(1, 1)))


@pytest.mark.parametrize("name", ["div", "mean"])
def test_a_reference_divides_as_the_cpu_does(gpu, torch, name):
    """The kernel multiplies by the reciprocal, which gives less than 1."""
    function = {"div": lambda x: x.sum(-1) / 49, "mean": lambda x: x.mean(-1)}[name]
    inputs = gpu({"x": torch.ones(4, 49, dtype=torch.float64)})
    for value in (1.0, 49 * (1 / 49)):
        actual = gpu(torch.full((4,), value, dtype=torch.float64))
        report = gpu.assert_agrees(ulpwatch.verify, function, inputs, actual, checks=[{"rule": "exact"}])
        assert report.passed == (value == 1)


def test_an_integer_divided_by_zero_raises_as_on_the_cpu(gpu, torch):
    inputs = gpu({"a": torch.arange(4), "b": torch.tensor([1, 1, 0, 1])})
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ulpwatch.verify(lambda a, b: a // b, inputs, inputs["a"] // inputs["b"])


def test_a_custom_op_does_not_compute_its_own_reference(gpu, torch, caplog):
    with torch.library._scoped_library("ulpwatch_test", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
        library.impl("twice", lambda x: 2 * x, "CPU")
        library.impl("twice", lambda x: 3 * x, "CUDA")
        x = gpu(torch.randn(8, 8))
        assert ulpwatch.verify(lambda x: torch.ops.ulpwatch_test.twice(x), {"x": x}, 3 * x).failed
    assert "twice.default on a device" in caplog.text


def test_what_a_device_cannot_trace_is_judged_on_the_cpu(gpu, torch, caplog):
    def dropped(x):
        torch.manual_seed(0)
        return x * (torch.rand(x.shape) > 0.5)

    x = torch.randn(8, 8)
    references = [dropped, lambda x: torch.fft.fft(x).real, lambda x: torch.from_numpy(x.numpy() * 2)]
    for reference in references:
        assert ulpwatch.verify(reference, {"x": gpu(x)}, gpu(reference(x)))
    assert ulpwatch.verify(lambda x: np.tanh(x), {"x": gpu(x)}, gpu(x.tanh()))
    assert caplog.text.count("moves from") == 4


def test_a_model_is_judged_on_its_device(gpu, torch, caplog):
    class Wrong(torch.nn.Tanh):
        def forward(self, x):
            return x.tanh() * 1.001

    trusted = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    port, x = gpu(copy.deepcopy(trusted)), gpu(torch.randn(6, 8))
    assert ulpwatch.verify_model(port, (x,), trusted, reference_device="cpu")
    assert not caplog.text
    assert ulpwatch.verify_model(port, (x,), trusted)
    assert caplog.text.count("was computed on") == 3
    port[1] = Wrong()
    assert ulpwatch.verify_model(port, (x,), trusted).first_failure == "1"
