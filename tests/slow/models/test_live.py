"""`verify_model` on live ports."""

import copy
import gc
import tracemalloc

import psutil
import pytest

import ulpwatch
from tests.slow.models.small import (
    WIDTH,
    Cache,
    Residual,
    Transformer,
    assert_passes,
    failures,
    first_finding,
    functional,
    mlp,
    nn,
    ported,
    tokens,
    torch,
    warnings_of,
)
from ulpwatch import InputError
from ulpwatch.api import model_comparison
from ulpwatch.execution.check import without_diagnosis


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_correct_port_passes_with_its_modules_in_the_order_in_which_they_finished(dtype):
    reference = Transformer()
    parts = assert_passes(ported(reference, dtype), (tokens(),), reference).to_dict()["parts"]
    block = ["norm", "attn.qkv", "attn.proj", "attn", "mlp.0", "mlp.1", "mlp.2", "mlp"]
    assert list(parts) == ["embed", *(f"blocks.0.{x}" for x in block), "blocks.0", "head", "(model)"]
    assert [parts[x]["layer"]["depth"] for x in ("(model)", "blocks.0", "blocks.0.mlp.1")] == [0, 1, 3]
    head, unit = parts["head"]["layer"], torch.finfo(getattr(torch, dtype)).eps
    assert unit / 10 < head["own_error"] < head["accumulated_error"] < 4 * unit


def without_residual(self, x, mask, cache):
    x = self.attn(self.norm(x), mask=mask, cache=cache)[0]
    return x + self.mlp(x)


def without_mask(self, x, mask, cache):
    x = x + self.attn(self.norm(x), cache=cache)[0]
    return x + self.mlp(x)


def with_other_scale(self, x, mask, cache):
    x = x + self.attn(self.norm(x), mask=mask, cache=cache, scale=0.5)[0]
    return x + self.mlp(x)


def with_transposed_scores(self, x, mask=None, cache=None):
    q, k, v = self.qkv(x).chunk(3, -1)
    weights = (k @ q.mT * 0.25 + mask).softmax(-1)
    return self.proj(weights @ v), weights


def with_other_default(self, x, mask=None, cache=None, scale=0.5):
    return type(self).forward(self, x, mask, cache, scale)


def with_large_eps(self, x):
    return functional.layer_norm(x, (WIDTH,), self.weight, self.bias, 1e-3)


@pytest.mark.parametrize(
    ("module", "forward", "dtype", "cause", "words"),
    [
        ("blocks.0.norm", with_large_eps, "float32", "formula", "0.001 in place of 1e-5"),
        ("blocks.0.mlp.1", lambda _, x: functional.gelu(x, approximate="tanh"), "float32", "formula", "tanh"),
        ("blocks.0", without_residual, "bfloat16", "missing_term", "x = x + self.attn"),
        ("blocks.0", without_mask, "bfloat16", "arguments", "blocks.0.attn with mask = None"),
        (
            "blocks.0",
            with_other_scale,
            "float16",
            "arguments",
            "scale = 0.5, where the reference passes 0.25",
        ),
        ("blocks.0.attn", with_other_default, "float32", "formula", "0.5 in place of 0.25"),
        ("blocks.0.attn", with_transposed_scores, "bfloat16", None, ""),
    ],
)
def test_only_the_module_whose_own_code_is_wrong_fails(module, forward, dtype, cause, words):
    reference = Transformer()
    report = ulpwatch.verify_model(ported(reference, dtype, **{module: forward}), (tokens(),), reference)
    assert (report.to_dict()["first_failure"], failures(report)) == (module, [module])
    assert cause in (first_finding(report)["cause"], None)
    assert words in first_finding(report)["message"]
    assert f"The first wrong module is {module} " in report.summary()


@without_diagnosis()
def test_a_mask_may_use_any_large_value_but_not_other_places():
    reference = Transformer()
    port = ported(reference)
    port.masked = -1e4
    assert_passes(port, {"tokens": tokens()}, reference)
    port.masked = -5.0
    assert failures(ulpwatch.verify_model(port, {"tokens": tokens()}, reference)) == ["(model)"]


def test_a_module_that_overwrites_an_input_fails_only_if_that_is_used_again():
    def in_place(self, x):
        return x.tanh_()

    reference, x = mlp(), torch.randn(8, WIDTH)
    assert_passes(ported(reference, **{"1": in_place}), x, reference)
    reference = ported(reference, root=lambda self, x: self[2](self[1](y := self[0](x)) + y))
    report = ulpwatch.verify_model(ported(reference, **{"1": in_place}), x, reference)
    assert (failures(report), first_finding(report)["cause"]) == (["1"], "input_modified")


def test_a_model_that_gives_only_nan_has_no_verdict():
    assert ulpwatch.verify_model(mlp(), torch.full((8, WIDTH), torch.nan)).status == "unchecked"


def test_a_hook_is_part_of_its_module():
    reference = mlp()
    port = ported(reference)
    port[0].register_forward_hook(lambda _, __, output: output * 1.001)
    with pytest.raises(AssertionError, match=r"first wrong module is 0 \(Linear\).*times 1.001"):
        ulpwatch.assert_model(port, torch.randn(8, WIDTH), reference)


@without_diagnosis()
def test_a_cache_is_read_and_its_update_is_checked():
    reference, cache = Transformer(layers=2), Cache()
    with torch.no_grad():
        reference(tokens(5), cache)
    inputs = {"tokens": tokens(2), "cache": cache}
    assert_passes(reference, inputs)
    assert cache.keys[0].shape[1] == 5

    def forgetful(self, x, mask=None, cache=None):
        result = type(self).forward(self, x, mask, cache)
        cache.keys[self.layer] = cache.keys[self.layer].roll(1, 1)
        return result

    report = ulpwatch.verify_model(ported(reference, blocks_0_attn=forgetful), inputs, reference)
    assert failures(report) == ["blocks.0.attn"]
    assert report.to_dict()["parts"]["blocks.0.attn"]["layer"]["tensor"] == "the updated cache.keys.0"


class RunningTotal(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.randn(WIDTH))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        result = x * self.total * self.calls
        self.total += x.sum(0)
        return result


def test_a_modules_state_is_an_input_and_an_output_and_is_left_as_it_was():
    reference, port, x = nn.Sequential(RunningTotal()), nn.Sequential(RunningTotal()), torch.randn(4, WIDTH)
    assert first_finding(ulpwatch.verify_model(port, x, reference))["cause"] == "weights"
    before = port[0].total.copy_(reference[0].total * 1.01).clone()
    assert_passes(port, x, reference)
    assert (port[0].calls, reference[0].calls, port[0].total.tolist()) == (0, 0, before.tolist())
    assert not any(module._forward_hooks or module._compiled_call_impl for module in (port[0], reference[0]))

    def averaging(self, x):
        result = x * self.total
        self.total += x.mean(0)
        return result

    assert failures(ulpwatch.verify_model(ported(port, **{"0": averaging}), x, reference)) == ["0"]


@without_diagnosis()
def test_a_module_that_is_called_twice_has_two_parts():
    reference, x = Residual().eval(), torch.randn(2, 3, 6, 6)
    assert list(assert_passes(reference, x).parts) == ["conv", "bn", "act", "act #2", "(model)"]
    highest = reference.bn(reference.conv(x)).max().item()
    report = ulpwatch.verify_model(ported(reference, act=lambda _, x: x.clamp(0, highest)), x, reference)
    assert (report.first_failure, failures(report)) == ("act", ["act #2"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fused", [["conv", "bn"], ["conv", "bn", "act"]])
@without_diagnosis()
def test_a_folded_batch_norm_is_judged_with_its_convolution(dtype, fused):
    class Unit(Residual):
        def forward(self, x):
            return self.act(self.bn(self.conv(x)))

    def fold(model):
        return torch.ao.quantization.fuse_modules(model, fused).to(getattr(torch, dtype))

    reference, x = Unit().eval(), torch.randn(2, 3, 8, 8).to(getattr(torch, dtype))
    assert " + ".join(fused) in warnings_of(assert_passes(fold(reference), x, reference))["fused"]
    wrong = copy.deepcopy(reference)
    wrong.bn.eps = 0.2
    assert ulpwatch.verify_model(fold(wrong), x, reference).first_failure in fused


@without_diagnosis()
def test_modules_that_the_port_lacks_are_judged_with_their_parent():
    def fused(activation):
        def forward(self, x):
            return functional.linear(activation(self[0](x)), self[2].weight, self[2].bias)

        return ported(reference, "bfloat16", root=forward)

    reference, x = mlp(), torch.randn(8, WIDTH).bfloat16()
    report = assert_passes(fused(torch.tanh), x, reference)
    assert list(report.parts) == ["0", "(model)"]
    assert "1, 2" in warnings_of(report)["missing"]
    assert failures(ulpwatch.verify_model(fused(lambda x: x), x, reference)) == ["(model)"]


@without_diagnosis()
def test_an_activation_that_does_nothing_is_no_fusion():
    reference = mlp()
    port = ported(reference)
    port[1] = nn.Identity()
    assert failures(ulpwatch.verify_model(port, torch.randn(8, WIDTH), reference)) == ["1"]


def test_a_port_may_call_a_module_in_chunks():
    reference = mlp()
    port = ported(
        reference, root=lambda self, x: self[2](torch.cat([self[1](y) for y in self[0](x).chunk(2)]))
    )
    assert list(assert_passes(port, torch.randn(8, WIDTH), reference).parts) == ["0", "2", "(model)"]


class Renamed(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.inner = layers

    def forward(self, hidden):
        return (self.inner(hidden),)


@without_diagnosis()
def test_names_pair_modules_and_their_children():
    reference, x = mlp(), torch.randn(8, WIDTH)
    port = Renamed(ported(reference, **{"1": lambda _, x: x.sigmoid()}))
    assert ulpwatch.verify_model(port, x, reference).first_failure == "1"
    reference, port = Renamed(reference), nn.Sequential(port.inner)
    assert ulpwatch.verify_model(port, x, reference).first_failure == "(model)"
    assert ulpwatch.verify_model(port, x, reference, names={"0": "inner"}).first_failure == "inner.1"
    with pytest.raises(
        InputError, match=r"names: the reference has an unknown module 'iner'. Did you mean 'inner'"
    ):
        ulpwatch.verify_model(port, x, reference, names={"0": "iner"})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_differ_are_reported_as_such(dtype):
    reference = Transformer()
    port = ported(reference, dtype)
    with torch.no_grad():
        port.blocks[0].attn.proj.weight.copy_(port.blocks[0].attn.proj.weight.T.clone())
    report = ulpwatch.verify_model(port, tokens(), reference)
    assert failures(report) == ["blocks.0.attn.proj"]
    assert first_finding(report) == {
        "cause": "weights",
        "message": "The weights differ from the reference's: blocks.0.attn.proj.weight, "
        "in 240 of 256 elements.",
    }


def test_a_weight_differs_even_where_these_inputs_do_not_reach():
    reference = nn.Sequential(nn.Embedding(30, 4))
    port = ported(reference)
    port[0].weight.data[25] = 0
    assert first_finding(ulpwatch.verify_model(port, tokens(), reference))["cause"] == "weights"


def test_another_class_may_hold_its_weight_transposed():
    class Transposed(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.weight, self.bias = nn.Parameter(linear.weight.T.clone()), linear.bias

        def forward(self, x):
            return x @ self.weight + self.bias

    reference = mlp()
    port = nn.Sequential(Transposed(reference[0]), *reference[1:])
    assert_passes(port, torch.randn(8, WIDTH), reference)


def test_an_overflow_fails_though_each_module_rounds_correctly():
    reference = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    reference[0].weight.data *= 4
    x = torch.randn(8, WIDTH).sign() * 60_000
    report = ulpwatch.verify_model(ported(reference, "float16"), x.half(), reference)
    assert (failures(report), first_finding(report)["cause"]) == (["0"], "nonfinite")


def test_a_fault_that_hooks_would_hide_is_found():
    def fast_path(self, x):
        y = self[2](self[1](self[0](x)))
        return y if self[0]._forward_hooks else y * 1.01

    reference = mlp()
    port, x = ported(reference, root=fast_path), torch.randn(8, WIDTH)
    assert first_finding(ulpwatch.verify_model(port, x, reference))["cause"] == "scaled"
    report = ulpwatch.verify_model(torch.compile(port, backend="eager"), x, reference)
    assert (failures(report), first_finding(report)["cause"]) == (["(model)"], "unobserved")


def test_an_encoder_passes_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True), 1).eval()
    padding = torch.arange(8) > torch.tensor([[4], [9]])
    assert_passes(model, {"src": torch.randn(2, 8, WIDTH), "src_key_padding_mask": padding})


def test_a_norm_may_stay_wide_and_a_product_may_narrow_its_input():
    reference = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
    reference[0].weight.data.normal_()
    port = ported(reference, "bfloat16", **{"1": lambda self, x: nn.Linear.forward(self, x.bfloat16())})
    port[0].float()
    assert_passes(port, torch.randn(64, WIDTH), reference)


def test_torchscript_is_judged_as_a_whole():
    reference = mlp()
    with pytest.warns(DeprecationWarning, match="torch.jit"):
        port = torch.jit.script(reference)
    assert list(assert_passes(port, torch.randn(8, WIDTH), reference).parts) == ["(model)"]


def test_pytorchs_own_encoder_passes():
    reference = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True).eval()
    assert_passes(ported(reference, "bfloat16"), torch.randn(2, 8, WIDTH).bfloat16(), reference)


def test_mixed_precision_passes():
    model = mlp()
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_passes(model, torch.randn(8, WIDTH)).to_dict()["dtype"] == "bfloat16"


def test_dropout_gives_no_verdict():
    report = ulpwatch.verify_model(
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()), torch.randn(8, WIDTH)
    )
    assert report.status == "unchecked"
    assert "eval()" in report.summary()


@without_diagnosis()
def test_a_compiled_port_is_checked_module_by_module():
    reference, x = mlp(), torch.randn(8, WIDTH).bfloat16()
    port = torch.compile(ported(reference, "bfloat16"), backend="eager", fullgraph=True)
    port(x)
    assert list(assert_passes(port, x, reference).parts) == ["0", "1", "2", "(model)"]
    wrong = torch.compile(
        ported(reference, "bfloat16", **{"1": lambda _, x: x.clamp(-1, 1)}), backend="eager"
    )
    assert failures(ulpwatch.verify_model(wrong, x, reference)) == ["1"]


def test_a_report_holds_no_file_open_for_each_module():
    model = nn.Sequential(*(nn.Flatten() for _ in range(20)))
    before = psutil.Process().num_fds()
    comparison = model_comparison(model, torch.randn(8, 1024))
    assert (len(comparison.outputs), psutil.Process().num_fds() - before < 5) == (21, True)


def test_memory_does_not_grow_with_the_number_of_modules():
    def peak(layers):
        model, x = nn.Sequential(*(Roll() for _ in range(layers))), torch.randn(2**18)
        gc.disable()
        tracemalloc.start()
        assert_passes(model, x)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        gc.enable()
        return size

    class Roll(nn.Module):
        def forward(self, x):
            return x.roll(1)

    peak(1)
    assert peak(16) < 1.2 * peak(6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, ()), "model: expected a module"),
        ((lambda x: x, ()), "reference: expected a torch.nn.Module .* none was given"),
        ((nn.Tanh(), 3), "inputs: expected a tuple or a dict"),
        ((nn.Flatten(0), torch.ones(2, 3), nn.Tanh()), r"the model gives float32 \[6\], but .* \[2, 3\]"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ulpwatch.verify_model(*arguments)
