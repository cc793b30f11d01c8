"""Dumps from ONNX Runtime."""

from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from benchmarks.models.outputs import Dumps, record, recording
from benchmarks.models.pretrained import Inputs


class _Exposed(nn.Module):
    """Returns each module's output, which makes it an output of the exported graph."""

    def __init__(self, model: nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *values: Tensor) -> Any:
        with recording(self.model) as dumps:
            if self.keywords:
                self.model(**dict(zip(self.keywords, values, strict=True)))
            else:
                self.model(*values)
        return tuple(dumps.values())


def onnx_dumps(model: nn.Module, inputs: Inputs) -> Dumps:
    keywords = list(inputs) if isinstance(inputs, dict) else []
    values = tuple(inputs.values()) if isinstance(inputs, dict) else inputs
    program = torch.onnx.export(_Exposed(model, keywords).eval(), values, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    feed = {slot.name: value.numpy() for slot, value in zip(session.get_inputs(), values, strict=True)}
    outputs = map(torch.from_numpy, session.run(None, feed))
    return dict(zip(record(model, inputs), outputs, strict=True))
