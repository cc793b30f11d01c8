"""The correct ports."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import nn

from benchmarks.models.outputs import record, rejected_by_assert_close, rms
from benchmarks.models.port import Setup, Verdict, judge, layer_outputs
from benchmarks.models.pretrained import HUB_NAMES, converted


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    layers: int
    rejected_layers: int
    # The last layer's RMS error, relative to the reference's RMS.
    final_error: float


def _fold_batch_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


@dataclass(frozen=True)
class CorrectPort:
    setup: Setup
    # Every port uses sdpa.
    reference_attention: str = "sdpa"
    folded: bool = False

    @property
    def name(self) -> str:
        against = "/sdpa-against-eager" * (self.reference_attention == "eager")
        return self.setup.name + against + "/folded-batch-norm" * self.folded

    def run(self, seed: int) -> Result:
        setup = self.setup
        reference = setup.reference(cut=False, attention=self.reference_attention)
        port = converted(setup.reference(cut=False), torch.float32)
        if self.folded:
            _fold_batch_norms(port)
        inputs = setup.inputs(port.to(setup.dtype), seed)
        verdict = judge(setup.form, port, inputs, reference)

        actual = layer_outputs(setup.form, port, inputs)
        if self.folded:
            # A folded convolution has no counterpart, and nobody would compare it.
            modules = dict(port.named_modules())
            actual = {name: x for name, x in actual.items() if not isinstance(modules[name], nn.Conv2d)}
        expected = record(reference, replace(setup, dtype=torch.float32).inputs(reference, seed))
        last = next(reversed(actual))
        error = rms(actual[last] - expected[last]) / rms(expected[last])
        return Result(verdict, len(actual), rejected_by_assert_close(actual, expected), error)


PORTS = [
    *(
        CorrectPort(Setup(model, dtype))
        for model in HUB_NAMES
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    ),
    CorrectPort(Setup("distilgpt2", torch.float32), reference_attention="eager"),
    CorrectPort(Setup("minilm", torch.bfloat16), reference_attention="eager"),
    CorrectPort(Setup("distilgpt2", torch.float16, usage="two-steps")),
    CorrectPort(Setup("distilgpt2", torch.bfloat16, usage="cache")),
    CorrectPort(Setup("resnet18", torch.float32), folded=True),
    CorrectPort(Setup("resnet18", torch.float16), folded=True),
    CorrectPort(Setup("minilm", torch.float32, "backward")),
    CorrectPort(Setup("resnet18", torch.bfloat16, "backward")),
    CorrectPort(Setup("minilm", torch.float16, "dumps-file")),
    CorrectPort(Setup("distilgpt2", torch.bfloat16, "dumps-blocks")),
    CorrectPort(Setup("minilm", torch.float32, "onnx")),
    CorrectPort(Setup("resnet18", torch.float32, "onnx")),
    CorrectPort(Setup("distilgpt2", torch.bfloat16, "compiled")),
    CorrectPort(Setup("minilm", torch.float16, "compiled")),
    CorrectPort(Setup("resnet18", torch.float32, "compiled")),
]
