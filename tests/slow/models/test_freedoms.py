"""What a correct port may do in another way, and the faults that look like it."""

import copy

import pytest

import ulpwatch
from tests.slow.models.small import (
    WIDTH,
    assert_passes,
    dumps_of,
    failures,
    first_finding,
    functional,
    mlp,
    nn,
    ported,
    torch,
    warnings_of,
)
from ulpwatch.execution.check import without_diagnosis


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = mlp()

    def forward(self, a, b):
        return self.tower(a) - self.tower(b)


@pytest.mark.parametrize(("dtype", "apart"), [("float32", 1), ("float32", 1e-3), ("bfloat16", 1)])
@without_diagnosis()
def test_calls_of_one_module_may_come_in_another_order(dtype, apart):
    reference, a = Twins(), torch.randn(8, WIDTH)
    inputs = [x.to(getattr(torch, dtype)) for x in (a, a + apart * torch.randn(8, WIDTH))]
    port = ported(reference, dtype, root=lambda self, a, b: -self.tower(b) + self.tower(a))
    report = assert_passes(port, inputs, reference, backward=True)
    assert ("tower.1 #2.grad" in report.parts, warnings_of(report)) == (True, {})
    wrong = ported(reference, dtype, root=lambda self, a, b: self.tower(b) - self.tower(a))
    assert failures(ulpwatch.verify_model(wrong, inputs, reference)) == ["(model)"]


def test_calls_in_another_order_may_differ_only_in_a_number():
    reference = ported(
        nn.Sequential(nn.Identity()),
        root=lambda self, x: self[0](x, 2) - self[0](x, 3),
        **{"0": lambda _, x, power: x**power},
    )
    port = ported(reference, root=lambda self, x: -self[0](x, 3) + self[0](x, 2))
    assert_passes(port, torch.randn(8, WIDTH), reference)


@without_diagnosis()
def test_calls_stay_in_order_while_rounding_builds_up_in_their_argument():
    def forward(self, time):
        speeds = []
        for _ in range(8):
            speeds.append(self[0](time))
            time = time + 0.01
        return torch.stack(speeds)

    reference = ported(nn.Sequential(nn.Linear(1, WIDTH)), root=forward)
    assert_passes(ported(reference, "bfloat16"), torch.ones(1).bfloat16(), reference)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@without_diagnosis()
def test_a_later_call_starts_from_the_buffers_that_the_one_before_left(dtype):
    def forgets(self, a, b):
        first = self.tower(a)
        self.tower.reset_running_stats()
        return first - self.tower(b)

    reference, inputs = Twins(), torch.randn(2, 8, WIDTH).to(getattr(torch, dtype)).unbind()
    reference.tower = nn.BatchNorm1d(WIDTH)
    assert_passes(ported(reference, dtype), inputs, reference, backward=True)
    for wrong in (forgets, lambda self, a, b: -self.tower(b) + self.tower(a)):
        assert ulpwatch.verify_model(ported(reference, dtype, root=wrong), inputs, reference).failed


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)


def attention(kind, scale=0.25, filler=None):
    def forward(self, x, seen):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        if kind == "fused":
            y = functional.scaled_dot_product_attention(q, k, v, seen, scale=scale)
        else:
            mask = torch.zeros(seen.shape, dtype=x.dtype).masked_fill(~seen, torch.finfo(x.dtype).min)
            y = (q @ k.mT * scale + mask).softmax(-1) @ v
        return self.out(y if filler is None else y.masked_fill(~seen.any(-1, keepdim=True), filler))

    return forward


def left_padded(dtype):
    kept = torch.arange(8) >= torch.tensor([[3], [0]])
    return torch.randn(2, 8, WIDTH).to(getattr(torch, dtype)), kept[:, None, None].expand(2, 1, 8, 8).tril()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("own", "other"), [("eager", "fused"), ("fused", "eager")])
@without_diagnosis()
def test_a_wholly_masked_row_may_be_zero_or_the_mean_and_nothing_else(own, other, dtype):
    reference, inputs = ported(Padded(), root=attention(own)), left_padded(dtype)
    assert_passes(ported(reference, dtype, root=attention(other)), inputs, reference, backward=True)
    for wrong in (attention(other, scale=0.3), attention(other, filler=100)):
        report = ulpwatch.verify_model(ported(reference, dtype, root=wrong), inputs, reference)
        assert failures(report) == ["(model)"]


@pytest.mark.parametrize("seen", [torch.ones(8, 8).tril(-1), torch.zeros(8, 8)])
@without_diagnosis()
def test_a_masked_row_that_is_no_padding_must_not_leak(seen):
    reference, inputs = ported(Padded(), root=attention("fused")), (torch.randn(2, 8, WIDTH), seen.bool())
    assert ulpwatch.verify_model(ported(reference, root=attention("eager")), inputs, reference).failed


@pytest.mark.parametrize("mix", [lambda y: y.mean(-2), lambda y: y[..., 0, :], lambda y: y + y.roll(1, -2)])
@without_diagnosis()
def test_masked_rows_must_not_reach_other_positions(mix):
    def model(kind):
        own = ported(nn.Sequential(layer), **{"0": attention(kind)})
        return ported(own, root=lambda self, x, seen: mix(self[0](x, seen)))

    layer = Padded()
    report = ulpwatch.verify_model(model("eager"), left_padded("float32"), model("fused"))
    assert failures(report) == ["0"]
    assert "Later code reads that padding" in first_finding(report)["message"]


def test_masked_rows_are_named_and_do_not_hide_a_cause():
    reference = ported(Padded(), root=attention("eager"))
    port = ported(reference, root=attention("fused", scale=0.3))
    report = ulpwatch.verify_model(port, left_padded("float32"), reference)
    assert "0.3 in place of 0.25" in first_finding(report)["message"]
    assert list(warnings_of(report)) == ["masked_rows"]


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, WIDTH))

    def forward(self, x):
        angles = torch.arange(len(x))[:, None] * self.frequencies.float()
        return x * angles.cos().to(x.dtype) + x.roll(1, -1) * angles.sin().to(x.dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("is_dumped", [False, True])
def test_rotary_frequencies_must_stay_wide(dtype, is_dumped):
    def checked():
        return ulpwatch.verify_model(dumps_of(port, x) if is_dumped else port, x, reference)

    reference, x = nn.Sequential(Rotary(), nn.Tanh()), torch.randn(512, WIDTH).to(getattr(torch, dtype))
    port = ported(reference, dtype)
    report = checked()
    assert (failures(report), first_finding(report)["cause"]) == (["0"], "low_precision")
    assert "0.frequencies is rounded" in first_finding(report)["message"]
    port[0].frequencies = reference[0].frequencies.clone()
    assert checked().status == "passed"


def test_a_buffer_may_be_rounded_where_the_input_is_as_sensitive_or_a_tie_decides():
    norm = nn.BatchNorm1d(WIDTH).eval()
    norm.running_mean.normal_(100)
    norm.bias.data.normal_()
    assert_passes(ported(norm, "bfloat16"), (norm.running_mean + torch.randn(8, WIDTH)).bfloat16(), norm)
    gate = ported(nn.Identity(), root=lambda self, x: x * (x >= self.limit))
    gate.register_buffer("limit", torch.tensor(1.001))
    assert_passes(ported(gate, "bfloat16"), torch.tensor([1.0, 2.0]), gate)


@without_diagnosis()
def test_a_buffer_may_be_rounded_where_a_single_result_cancels():
    shift = ported(nn.Identity(), root=lambda self, x: x - self.mean)
    shift.register_buffer("mean", torch.tensor([20.06]))
    for x in (20, 20.125):
        assert_passes(ported(shift, "bfloat16"), torch.tensor([x]).bfloat16(), shift)


class Flat(nn.Module):
    """Has none of the reference's names, and holds its rows in its own way."""

    def __init__(self, reference, factor=1, arrange=lambda x: x):
        super().__init__()
        self.factor, self.arrange = factor, arrange
        self.layers = nn.ModuleList(copy.deepcopy(x) for x in reference.modules() if type(x) is nn.Linear)

    def forward(self, x):
        a, b, c, d = self.layers
        y = (a(self.arrange(x)).float().tanh() * self.factor).to(x.dtype)
        return self.arrange(d(c(b(y)).tanh()))


@without_diagnosis()
def test_modules_with_other_names_pair_by_their_weights():
    reference, x = nn.Sequential(mlp(), mlp()), torch.randn(16, WIDTH).bfloat16()
    assert "1.2.grad" in assert_passes(Flat(reference).bfloat16(), x, reference, backward=True).parts
    assert failures(ulpwatch.verify_model(Flat(reference, 1.01).bfloat16(), x, reference)) == ["(model)"]


@pytest.mark.parametrize("arrange", [lambda x: x.flip(0), lambda x: x.transpose(0, 1)])
@without_diagnosis()
def test_modules_that_pair_by_their_weights_may_get_their_rows_in_another_order(arrange):
    reference, x = nn.Sequential(mlp(), mlp()), torch.randn(2, 4, WIDTH).bfloat16()
    assert_passes(Flat(reference, arrange=arrange).bfloat16(), x, reference, backward=True)


@without_diagnosis()
def test_a_gross_fault_among_modules_that_pair_by_their_weights_is_not_lost_in_their_parent():
    def model(name, eps=1e-5, factor=1):
        layers = nn.ModuleDict({name: nn.LayerNorm(WIDTH, eps)})
        return ported(layers, root=lambda self, x: x + self[name](x * factor) / 1000)

    reference, x = model("norm"), (torch.randn(8, WIDTH) + 4).bfloat16()
    assert failures(ulpwatch.verify_model(model("ln", eps=1).bfloat16(), x, reference)) == ["norm"]
    report = assert_passes(model("ln", factor=2).bfloat16(), x, reference)
    assert "(model)" in warnings_of(report)["regrouped"]
