"""What a row of the table is, and the machine that runs it."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import ulpwatch

Report = dict


class LackingError(Exception):
    """The machine has no such instruction or kernel, which is no surprise."""


class Machine(NamedTuple):
    # The GPU's compute capability, such as 90, or 0 on a CPU.
    architecture: int
    name: str
    # Whether to use sizes that take no time.
    small: bool

    @classmethod
    def find(cls, small: bool, on_cpu: bool) -> "Machine":
        if on_cpu or not (torch.version.cuda and torch.cuda.is_available()):
            return cls(0, "CPU", small)
        major, minor = torch.cuda.get_device_capability()
        return cls(10 * major + minor, torch.cuda.get_device_name(), small)

    @property
    def is_gpu(self) -> bool:
        return self.architecture > 0

    def size(self, full: int, small: int) -> int:
        return small if self.small else full

    def draw(self, name: str, shape: tuple[int, ...], dtype: str, one_sign: bool = False) -> torch.Tensor:
        """Normal values, or uniform ones in [0, 1). They are the same on every machine."""
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = (torch.rand if one_sign else torch.randn)(shape, generator=generator)
        return values.to(getattr(torch, dtype)).to("cuda" if self.is_gpu else "cpu")


@dataclass(frozen=True)
class Row:
    """One verdict.

    Attributes:
        run: Takes the machine and this row. Returns the report, or None if the kernel was only compiled.
        stand_in: What runs in the kernel's place without a GPU.
        is_fault: Whether the verdict should be `failed`.
        architectures: The GPUs that have what it needs.
    """

    what: str
    run: Callable[[Machine, "Row"], Report | None]
    stand_in: str = "PyTorch CPU"
    precision: dict[str, object] = field(default_factory=dict)
    rule: str = "auto"
    is_fault: bool = False
    architectures: range = range(1000)

    def verify(self, kernel: Callable, reference: str | Callable, inputs: dict, **options) -> Report:
        checks = [{"rule": self.rule}]
        report = ulpwatch.verify_kernel(
            kernel, reference, inputs, precision=self.precision, checks=checks, **options
        )
        return report.to_dict()


def since(architecture: int) -> range:
    return range(architecture, 1000)


def gpus_for(*dtypes: str) -> range:
    """The GPUs whose matrix units take these dtypes."""
    oldest = {"tf32": 80, "bfloat16": 80, "float8_e4m3fn": 89}
    return since(max(oldest.get(dtype, 0) for dtype in dtypes))
