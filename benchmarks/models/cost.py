"""The time and memory of one check of the whole of distilgpt2."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.models.outputs import call
from benchmarks.models.port import Verdict, judge
from benchmarks.models.pretrained import converted, load, sample_inputs

MODEL = "distilgpt2"
TOKENS = 128


@dataclass(frozen=True)
class Cost:
    verdict: Verdict
    mib_before: int
    mib_peak: int


def _mib(field: str) -> int:
    # Unlike getrusage's peak, Linux's VmHWM is not inherited from the parent.
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def _measure(dtype: torch.dtype, seed: int) -> Cost:
    torch.set_num_threads(1)
    reference = load(MODEL)
    port, inputs = converted(reference, dtype), sample_inputs(MODEL, dtype, seed, TOKENS)
    with torch.no_grad():
        call(port, inputs)
    before = _mib("VmRSS")
    return Cost(judge("live", port, inputs, reference), before, _mib("VmHWM"))


def measure(dtype: torch.dtype, seed: int) -> Cost:
    """In a new process, so that the peak is this check's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, dtype, seed).result()
