"""`verify_model` on dumps."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ulpwatch
from tests.slow.models.small import (
    WIDTH,
    Residual,
    Transformer,
    assert_passes,
    dumps_of,
    failures,
    first_finding,
    mlp,
    ported,
    tokens,
    torch,
    warnings_of,
)
from tests.slow.models.test_live import with_large_eps, without_residual
from ulpwatch import InputError

KEPT = {
    "all": lambda module: True,
    "leaves": lambda module: not list(module.children()),
    "blocks": lambda module: type(module).__name__ in ("Block", "Transformer"),
}


@pytest.mark.parametrize(
    ("kept", "dtype"), [("all", "bfloat16"), ("leaves", "float16"), ("blocks", "float32")]
)
def test_correct_dumps_pass(kept, dtype):
    reference, x = Transformer(layers=2), tokens()
    report = assert_passes(dumps_of(ported(reference, dtype), x, only=KEPT[kept]), (x,), reference)
    assert warnings_of(report) == {}


@pytest.mark.parametrize(
    ("kept", "module", "forward", "blamed"),
    [
        ("all", "blocks.0.norm", with_large_eps, "blocks.0.norm"),
        ("all", "blocks.0", without_residual, "blocks.0"),
        ("leaves", "blocks.0", without_residual, "blocks.0"),
        ("blocks", "blocks.0.norm", with_large_eps, "blocks.0"),
    ],
)
def test_a_fault_is_located(kept, module, forward, blamed):
    reference, x = Transformer(), tokens()
    report = ulpwatch.verify_model(
        dumps_of(ported(reference, **{module: forward}), x, only=KEPT[kept]), x, reference
    )
    assert (report.first_failure, failures(report)) == (blamed, [blamed])
    assert kept != "blocks" or first_finding(report)["message"].endswith("in blocks.0.norm.")


def test_a_dump_of_an_input_settles_whose_fault_it_is():
    reference, x = mlp(), torch.randn(8, WIDTH)
    dumps = dumps_of(ported(reference, root=lambda self, x: self[2](self[1](self[0](x)).flip(0))), x)
    report = ulpwatch.verify_model(dumps, x, reference)
    assert report.first_failure == "2"
    assert "A dump named 2.input would tell" in warnings_of(report)["input_unknown"]
    assert failures(ulpwatch.verify_model(dumps | {"2.input": dumps["1"].flip(0)}, x, reference)) == [
        "(model)"
    ]


@pytest.mark.parametrize("form", ["last", "list", "numbered"])
def test_a_module_that_is_called_twice(form):
    reference, x = Residual().eval(), torch.randn(2, 3, 6, 6)
    dumps = dumps_of(reference, x)
    first, second = dumps["bn"].relu(), dumps["act"]
    dumps |= {"last": {}, "list": {"act": [first, second]}, "numbered": {"act": first, "act #2": second}}[
        form
    ]
    parts = assert_passes(dumps, x, reference).parts
    assert [name for name in parts if "act" in name] == ["act", "act #2"][form == "last" :]


@pytest.mark.parametrize("form", ["npz", "safetensors", "npy", "CSV", "bin"])
def test_files_give_the_same_result(form, tmp_path):
    reference, x = mlp(), torch.randn(1, 8, WIDTH)
    dumps = dumps_of(ported(reference, **{"1": lambda _, x: x.tanh() * 1.0001}), x)
    arrays = {f"layer{name}" if name else "(model)": values[0].numpy() for name, values in dumps.items()}
    path = tmp_path / f"dumps.{form}"
    if form == "npz":
        np.savez(path, **arrays)
    elif form == "safetensors":
        save_file(arrays, path)
    else:
        write = {
            "npy": np.save,
            "CSV": lambda at, x: np.savetxt(at, x, "%.9g", ";"),
            "bin": lambda at, x: x.tofile(at),
        }
        for name, values in arrays.items():
            write[form](tmp_path / f"{name}.{form}", values)
        path = tmp_path
    report = ulpwatch.verify_model(path, x, reference, names={f"layer{n}": str(n) for n in range(3)})
    assert (failures(report), first_finding(report)["cause"]) == (["1"], "scaled")


def test_widened_dumps_show_their_dtype_only_if_all_agree():
    reference, x = mlp(), torch.randn(8, WIDTH)
    widened = {
        name: y.float().numpy() for name, y in dumps_of(ported(reference, "bfloat16"), x.bfloat16()).items()
    }
    assert "bfloat16" in warnings_of(assert_passes(widened, x, reference))["dtype"]
    dumps = dumps_of(ported(reference, **{"1": lambda _, x: x.tanh().bfloat16().float()}), x)
    assert failures(ulpwatch.verify_model(dumps, x, reference)) == ["1"]


def test_dumps_that_fit_nothing_are_named():
    reference, x = mlp(), torch.randn(8, WIDTH)
    dumps = dumps_of(reference, x)
    assert "extra" in warnings_of(assert_passes(dumps | {"extra": x}, x, reference))["unpaired"]
    for wrong, message in [
        ({"extra": x}, "no dump is the output of one of the reference's modules.*unknown module 'extra'"),
        ({"0": dumps["0"].T}, r"the dump '0': its shape is \[16, 8\], but the reference's is \[8, 16\]"),
        ({"0": dumps["0"].view(torch.int32)}, "the dump '0': it holds int32, but the reference gives floats"),
        ({"0": "text"}, "the dump '0': expected a tensor of numbers"),
        (dumps | {"0.output": x}, "the dumps '0' and '0.output' are of one tensor"),
    ]:
        with pytest.raises(InputError, match=message):
            ulpwatch.verify_model(wrong, x, reference)
    with pytest.raises(InputError, match="backward: dumps hold no gradients"):
        ulpwatch.verify_model(dumps, x, reference, backward=True)


def test_dumps_without_the_models_output():
    reference, x = mlp(), torch.randn(8, WIDTH)
    dumps = dumps_of(reference, x)
    assert "incomplete" in warnings_of(assert_passes({"0": dumps["0"]}, x, reference))
    assert ulpwatch.verify_model({"0": dumps["0"], "logits": x}, x, reference).status == "unchecked"
    # Module 2 is right for its input, which nothing before it gives.
    wrong = {"0": dumps["0"], "2.input": x, "2": reference[2](x)}
    assert failures(ulpwatch.verify_model(wrong, x, reference)) == ["(model)"]


def test_narrow_dumps_of_a_folded_convolution_whose_input_was_not_dumped():
    block = Residual().eval()
    reference = torch.nn.Sequential(torch.nn.Tanh(), block.conv, block.bn).eval()
    port, x = torch.ao.quantization.fuse_modules(reference, ["1", "2"]).bfloat16(), torch.randn(2, 3, 6, 6)
    dumps = dumps_of(port, x.bfloat16(), only=lambda module: not isinstance(module, torch.nn.Tanh))
    assert "1 + 2" in warnings_of(assert_passes(dumps, x, reference))["fused"]
