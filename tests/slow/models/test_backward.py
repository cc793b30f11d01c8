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
    warnings_of,
)
from ulpwatch.execution.check import without_diagnosis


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


def halved_in_place(gradient):
    gradient.mul_(0.5)


@pytest.mark.parametrize("hook", [lambda x: x * 1.02, lambda x: x.clamp(-1, 1), halved_in_place])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@without_diagnosis()
def test_a_parameters_hooks_must_do_what_the_references_do(hook, dtype):
    reference, x = mlp(), torch.randn(8, WIDTH).to(getattr(torch, dtype))
    port, plain = ported(reference, dtype), ported(reference, dtype)
    port[2].weight.register_hook(hook)
    report = ulpwatch.verify_model(port, x, reference, backward=True)
    assert failures(report) == ["2.grad"]
    assert "the gradient of 2.weight after its hooks" in report.summary()
    reference[2].weight.register_hook(hook)
    assert_passes(port, x, reference, backward=True)
    assert failures(ulpwatch.verify_model(plain, x, reference, backward=True)) == ["2.grad"]


def test_a_hook_that_only_looks_passes_and_one_that_is_not_run_is_named():
    reference, seen = mlp(), []
    port = ported(reference)
    port[0].weight.register_hook(seen.append)
    port[0].bias.register_post_accumulate_grad_hook(seen.append)
    report = assert_passes(port, torch.randn(8, WIDTH), reference, backward=True)
    assert (len(seen), "0.bias" in warnings_of(report)["hooks"]) == (1, True)
    port[2].weight.register_hook(lambda gradient: seen.append(gradient.norm().item()))
    assert_passes(port, torch.randn(8, WIDTH), backward=True)


@pytest.mark.parametrize("target", ["weight", "input"])
@without_diagnosis()
def test_a_hook_that_a_forward_pass_adds_is_its_modules(target):
    def forward(self, x):
        if x.requires_grad:
            (self.weight if target == "weight" else x).register_hook(lambda gradient: gradient * 2)
        return functional.linear(x, self.weight, self.bias)

    reference = mlp()
    port = ported(reference, **{"0": forward})
    assert failures(ulpwatch.verify_model(port, torch.randn(8, WIDTH), reference, backward=True)) == [
        "0.grad"
    ]


@pytest.mark.parametrize("way", ["frozen", "a buffer", "renamed and frozen", "renamed and detached"])
@without_diagnosis()
def test_a_parameter_may_be_frozen_only_if_the_references_is(way):
    reference, x = mlp(), torch.randn(8, WIDTH)
    port = ported(reference, **{"2": lambda self, x: functional.linear(x, self.weight, bias.detach())})
    bias = port[2].bias.requires_grad_(way == "renamed and detached")
    del port[2].bias
    if way == "a buffer":
        port[2].register_buffer("bias", bias.data)
    else:
        port[2].register_parameter("bias" if way == "frozen" else "shift", bias)
    report = ulpwatch.verify_model(port, x, reference, backward=True)
    assert failures(report) == ["2.grad"]
    assert "computes no gradient for 2.bias" in first_finding(report)["message"]
    reference[2].bias.requires_grad_(False)
    assert_passes(port, x, reference, backward=True)


@without_diagnosis()
def test_a_frozen_first_layer_fails_though_no_gradient_reaches_it():
    reference = torch.nn.Sequential(torch.nn.Embedding(20, WIDTH), mlp())
    port = ported(reference)
    port[0].requires_grad_(False)
    assert failures(ulpwatch.verify_model(port, tokens(), reference, backward=True)) == ["0.grad"]


@without_diagnosis()
def test_a_caller_answers_for_a_module_that_it_runs_without_gradients():
    def taught(self, x):
        with torch.no_grad():
            target = self[0](x)
        return self[2](x) - target

    reference, x = ported(mlp(), root=taught), torch.randn(8, WIDTH)
    port = ported(reference)
    assert_passes(port, x, reference, backward=True)
    trained = ported(reference, root=lambda self, x: self[2](x) - self[0](x))
    assert failures(ulpwatch.verify_model(port, x, trained, backward=True)) == ["(model).grad"]
    assert ulpwatch.verify_model(trained, x, reference, backward=True).failed
    port[0].requires_grad_(False)
    assert_passes(port, x, reference, backward=True)


def test_a_sparse_gradient_costs_only_its_own_verdict():
    model = torch.nn.Sequential(torch.nn.Embedding(20, WIDTH, sparse=True), torch.nn.Tanh())
    parts = ulpwatch.verify_model(model, tokens(), backward=True).parts
    assert (parts["0.grad"].status, parts["1.grad"].status) == ("unchecked", "passed")


def test_gradients_that_the_port_does_not_show_get_no_verdict():
    reference, x = mlp(), torch.randn(8, WIDTH)
    port = ported(reference)
    assert ulpwatch.verify_model(lambda x: port(x), x, reference, backward=True).status == "unchecked"
    torch.nn.utils.parametrize.register_parametrization(port[0], "weight", Doubled())
    assert ulpwatch.verify_model(port, x, reference, backward=True).status == "unchecked"


class Doubled(torch.nn.Module):
    def forward(self, x):
        return x * 2

    def right_inverse(self, x):
        return x / 2
