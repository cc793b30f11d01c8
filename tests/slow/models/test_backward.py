"""`verify_model` with `backward`."""

import pytest

import ulpwatch
from tests.slow.models.small import (
    WIDTH,
    Residual,
    Transformer,
    assert_passes,
    failures,
    first_finding,
    functional,
    mlp,
    ported,
    tokens,
    torch,
)


def with_gradient(factor, x):
    """The very same values, with their gradient multiplied."""
    return x.detach() + factor * (x - x.detach())


def test_correct_gradients_pass_and_none_is_left_on_the_model():
    reference = Transformer()
    port = ported(reference, "bfloat16")
    parts = list(assert_passes(port, tokens(), reference, backward=True).parts)
    assert parts[parts.index("(model)") + 1 :][:2] == ["head.grad", "blocks.0.mlp.2.grad"]
    assert parts[-2:] == ["embed.grad", "(model).grad"]
    assert all(
        x.grad is None and type(x) is torch.nn.Parameter
        for x in (*port.parameters(), *reference.parameters())
    )


@pytest.mark.parametrize("training", [False, True])
def test_modules_that_work_in_place(training):
    assert_passes(Residual().train(training), torch.randn(2, 3, 6, 6), backward=True)


@pytest.mark.parametrize(
    ("module", "forward", "tensor"),
    [
        ("1", lambda _, x: with_gradient(1.01, x).tanh(), "the gradient of the input"),
        ("1", lambda _, x: x.tanh().detach(), "the gradient of the input"),
        (
            "2",
            lambda self, x: functional.linear(x, self.weight, self.bias.detach()),
            "the gradient of 2.bias",
        ),
        (
            "root",
            lambda self, x: self[2](with_gradient(2, self[1](self[0](x)))),
            "the gradient of the output of 1",
        ),
        ("root", lambda self, x: self[2](self[1](self[0](x).detach())), "the gradient of the output of 0"),
    ],
)
def test_a_wrong_gradient_is_its_modules(module, forward, tensor):
    reference = mlp()
    report = ulpwatch.verify_model(
        ported(reference, **{module: forward}), torch.randn(8, WIDTH), reference, backward=True
    )
    module = module.replace("root", "(model)")
    assert (report.first_failure, failures(report)) == (module, [f"{module}.grad"])
    assert report.to_dict()["parts"][f"{module}.grad"]["layer"]["tensor"] == tensor


@pytest.mark.parametrize("compiles", [False, True])
def test_a_fused_module_answers_for_its_childrens_weights(compiles):
    def port(factor):
        def forward(self, x):
            return functional.linear(self[0](x).tanh(), with_gradient(factor, self[2].weight), self[2].bias)

        model = ported(reference, root=forward)
        return torch.compile(model, backend="eager") if compiles else model

    reference, x = mlp(), torch.randn(8, WIDTH)
    assert_passes(port(1), x, reference, backward=True)
    report = ulpwatch.verify_model(port(1.01), x, reference, backward=True)
    assert (failures(report), first_finding(report)["cause"]) == (["(model).grad"], "scaled")
