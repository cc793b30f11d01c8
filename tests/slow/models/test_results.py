"""What a port returns and leaves behind, and ports that share out their work in another way."""

from dataclasses import dataclass

import pytest

import ulpwatch
from tests.slow.models.small import (
    WIDTH,
    assert_passes,
    failures,
    first_finding,
    functional,
    mlp,
    nn,
    ported,
    torch,
)
from ulpwatch.execution.check import without_diagnosis


class History:
    __slots__ = ("length", "rows")

    def __init__(self):
        self.rows, self.length = torch.randn(3, WIDTH), 3


@dataclass(frozen=True, slots=True)
class Result:
    values: object
    extra: object
    total: float


class Remembering(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault, self.kept, self.constant = fault, torch.ones(1, WIDTH), torch.ones(WIDTH)

    def forward(self, x, history, log):
        fault, y = self.fault, x * 2 * self.constant
        history.rows = y if fault == "overwrites" else torch.cat([history.rows, y])
        history.length += len(x) - (fault == "miscounts")
        self.kept = self.kept if fault == "forgets" else torch.cat([self.kept, y * (fault != "zeroes")])
        self.constant += fault == "corrupts"
        log += [] if fault == "skips" else [y]
        return Result(y, None if fault == "drops" else -y, y.sum().item() + (fault == "adds"))


@pytest.mark.parametrize(
    "fault", ["", "overwrites", "miscounts", "forgets", "zeroes", "corrupts", "skips", "drops", "adds"]
)
@without_diagnosis()
def test_every_result_and_every_update_is_checked(fault):
    port, history, log = Remembering(fault), History(), []
    report = ulpwatch.verify_model(port, (torch.randn(4, WIDTH), history, log), Remembering())
    assert report.status == ("failed" if fault else "passed")
    assert (len(history.rows), history.length, log, len(port.kept), port.constant[0]) == (3, 3, [], 1, 1)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        gate, values = self.up(x).chunk(2, -1)
        return x + self.down(self.act(gate) * values)


MOVED = {
    "the activation also multiplies": lambda factor: {
        "act": lambda _, x: functional.silu(x[..., :WIDTH]) * x[..., WIDTH:] * factor,
        "root": lambda self, x: x + self.down(self.act(self.up(x))),
    },
    "the product also adds the residual": lambda factor: {
        "down": lambda self, x, residual: nn.Linear.forward(self, x) * factor + residual,
        "root": lambda self, x: self.down(self.act((y := self.up(x))[..., :WIDTH]) * y[..., WIDTH:], x),
    },
    "the rows are in another order": lambda factor: {
        "root": lambda self, x: Gated.forward(self, x.flip(0)).flip(0) * factor
    },
}


@pytest.mark.parametrize("way", MOVED)
@without_diagnosis()
def test_work_may_move_between_a_module_and_its_parent(way):
    reference, x = Gated(), torch.randn(8, WIDTH)
    assert_passes(ported(reference, **MOVED[way](1)), x, reference)
    assert ulpwatch.verify_model(ported(reference, **MOVED[way](1.001)), x, reference).status == "failed"


def test_another_class_does_not_excuse_weights_that_were_not_loaded():
    class Table(nn.Embedding):
        pass

    reference = nn.Sequential(nn.Embedding(30, 4))
    port = nn.Sequential(Table.from_pretrained(reference[0].weight * (torch.arange(30) < 15)[:, None]))
    assert first_finding(ulpwatch.verify_model(port, torch.arange(9), reference))["cause"] == "weights"


class Joined(nn.Module):
    """Holds both products' weights transposed, in one parameter."""

    def __init__(self, reference, factor):
        super().__init__()
        self.factor, self.biases = factor, nn.ParameterList(reference[n].bias for n in (0, 2))
        self.both = nn.Parameter(torch.cat([reference[0].weight.T, reference[2].weight.T], 1).detach())

    def forward(self, x):
        first, second = (self.both.detach() + self.factor * (self.both - self.both.detach())).chunk(2, 1)
        return (x @ first + self.biases[0]).tanh() @ second + self.biases[1]


def test_the_gradients_of_joined_and_transposed_weights_are_checked():
    reference, x = mlp(), torch.randn(8, WIDTH)
    assert_passes(Joined(reference, 1), x, reference, backward=True)
    assert failures(ulpwatch.verify_model(Joined(reference, 2), x, reference, backward=True)) == [
        "(model).grad"
    ]


def test_tied_weights_must_stay_tied_for_a_backward_pass():
    reference, x = mlp(), torch.randn(8, WIDTH)
    reference[2].weight = reference[0].weight
    port = ported(reference)
    port[2].weight = nn.Parameter(port[0].weight.detach().clone())
    assert_passes(port, x, reference)
    assert "ties 2.weight to 0.weight" in ulpwatch.verify_model(port, x, reference, backward=True).summary()


def test_a_very_low_result_is_no_mask():
    reference = ported(mlp(), **{"1": lambda _, x: -1e5 * (1 + x * x)})
    port = ported(reference, **{"1": lambda _, x: -1e5 * (1.01 + x * x)})
    with without_diagnosis():
        assert failures(ulpwatch.verify_model(port, torch.randn(8, WIDTH), reference)) == ["1"]


def test_an_overflow_in_a_further_output_fails():
    reference = ported(nn.Identity(), root=lambda _, x: (x, x * 60_000))
    report = ulpwatch.verify_model(reference, torch.randn(8, WIDTH).half())
    assert (report.status, first_finding(report)["cause"]) == ("failed", "nonfinite")


@pytest.mark.parametrize("factor", [1, 0])
def test_each_part_of_a_joined_bias_of_zeros_has_its_gradient_checked(factor):
    def forward(self, x):
        bias = torch.cat([self.bias[:WIDTH], self.bias[WIDTH:] * factor])
        return torch.sub(*functional.linear(x, self.weight, bias).chunk(2, -1))

    reference = ported(mlp(), root=lambda self, x: self[0](x) - self[2](x))
    port = ported(nn.Linear(WIDTH, 2 * WIDTH), root=forward)
    port.weight.data = torch.cat([reference[0].weight, reference[2].weight]).detach()
    port.bias.data = torch.cat([reference[0].bias.data.zero_(), reference[2].bias.data.zero_()])
    with without_diagnosis():
        report = ulpwatch.verify_model(port, torch.randn(8, WIDTH), reference, backward=True)
    assert report.status == ("passed" if factor else "failed")
