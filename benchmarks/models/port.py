"""A port of a model, how it is handed to `verify_model`, and the verdict."""

import copy
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import nn

import ulpwatch
from benchmarks.models import pretrained
from benchmarks.models.onnx_runtime import onnx_dumps
from benchmarks.models.outputs import Dumps, call, record
from benchmarks.models.pretrained import Inputs

Form = Literal[
    "live",
    "backward",
    "compiled",
    # Compiled code that exists already does not call hooks that are added later.
    "compiled-warm",
    "dumps",
    # A file with the batch and token axes merged, as llama.cpp and vLLM hold them.
    "dumps-file",
    # Only the embeddings and the blocks' outputs.
    "dumps-blocks",
    "onnx",
]
# `head` keeps the vocabulary projection of a cut model, and `cache` passes a filled cache as an input.
Usage = Literal["plain", "head", "two-steps", "cache", "sentences"]


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: torch.dtype
    form: Form = "live"
    usage: Usage = "plain"

    @property
    def name(self) -> str:
        parts = (self.model, str(self.dtype).removeprefix("torch."), self.form, self.usage)
        return "/".join(part for part in parts if part not in ("live", "plain"))

    def reference(self, *, cut: bool, attention: str = "sdpa") -> nn.Module:
        head = self.usage == "head" or (self.usage == "plain" and not cut)
        model = pretrained.load(self.model, cut=cut, head=head, attention=attention)
        wrappers = {"two-steps": pretrained.TwoSteps, "sentences": pretrained.SentenceEmbedding}
        return wrappers[self.usage](model).eval() if self.usage in wrappers else model

    def inputs(self, port: nn.Module, seed: int) -> Inputs:
        inputs = pretrained.sample_inputs(self.model, self.dtype, seed)
        return pretrained.after_prefill(port, inputs["input_ids"]) if self.usage == "cache" else inputs


@dataclass(frozen=True)
class Verdict:
    """What ulpwatch said of a port: its status, or `raised`, and its first finding."""

    status: str
    seconds: float = 0.0
    module: str | None = None
    cause: str = ""
    message: str = ""


def layer_outputs(form: Form, port: nn.Module, inputs: Inputs) -> Dumps:
    if form == "onnx":
        return onnx_dumps(port, inputs)
    dumps = record(port, inputs, compiled=form.startswith("compiled"))
    if form == "dumps-blocks":
        return {name: x for name, x in dumps.items() if re.fullmatch(r"(transformer\.)?(drop|h\.\d+)", name)}
    return dumps


def _handed_over(form: Form, port: nn.Module, inputs: Inputs, folder: Path) -> Any:
    if form in ("live", "backward"):
        return port
    if form in ("compiled", "compiled-warm"):
        torch.compiler.reset()
        compiled = torch.compile(port)
        if form == "compiled-warm":
            with torch.no_grad():
                call(compiled, inputs)
        return compiled
    dumps = layer_outputs(form, port, inputs)
    if form == "dumps-file":
        merged = {name: (x.flatten(0, 1) if x.ndim == 3 else x).contiguous() for name, x in dumps.items()}
        safetensors.torch.save_file(merged, folder / "dumps.safetensors")
        return folder / "dumps.safetensors"
    return dumps


def judge(form: Form, port: nn.Module, inputs: Inputs, reference: nn.Module) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        model = _handed_over(form, port, inputs, Path(folder))
        started = time.perf_counter()
        try:
            report = ulpwatch.verify_model(
                model, copy.deepcopy(inputs), reference=reference, backward=form == "backward"
            )
        except Exception as error:
            return Verdict("raised", time.perf_counter() - started, message=repr(error))
        seconds = time.perf_counter() - started
    first = next(iter(report.to_dict()["findings"]), {"cause": "", "message": ""})
    return Verdict(report.status, seconds, report.first_failure, first["cause"], first["message"])
