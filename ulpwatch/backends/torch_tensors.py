"""A call's buffers as PyTorch tensors on a device, with their guard zones around them there too."""

from typing import Any

from ulpwatch.backends.base import Buffer, Call
from ulpwatch.backends.host import require
from ulpwatch.backends.memory import regions
from ulpwatch.errors import NoVerdictError, UnsupportedError


class TorchDevice:
    def __init__(self, name: str) -> None:
        self._torch = require("torch", "torch")
        try:
            self._device = self._torch.device(name)
            self._torch.zeros(1, device=self._device).cpu()
            self._module = self._torch.get_device_module(self._device)
            # Triton launches on the current device, whichever one holds its tensors.
            if self._device.index is not None and hasattr(self._module, "set_device"):
                self._module.set_device(self._device)
        except Exception as error:
            raise NoVerdictError("infrastructure", f"PyTorch cannot use {name!r}: {error}") from None

    def environment(self) -> dict[str, str]:
        found = {"torch": str(self._torch.__version__)}
        if self._device.type != "cpu":
            named = hasattr(self._module, "get_device_name")
            found["device"] = self._module.get_device_name(self._device) if named else self._device.type
        if self._device.type == "cuda":
            version = self._torch.version
            found["runtime"] = f"HIP {version.hip}" if version.hip else f"CUDA {version.cuda}"
        return found

    def upload(self, call: Call) -> tuple[dict[str, Any], dict[int, Any]]:
        """The tensors by name, and the memory that holds them. On `cpu` that is the shared file itself."""
        if self._device != self._torch.device("cpu") and not all(map(_has_zones, call.buffers.values())):
            raise NoVerdictError("input", f"guard pages need host memory, and {self._device} works on a copy")
        memory = {
            start: self._torch.from_numpy(data).to(self._device) for start, data in regions(call).items()
        }
        return {name: self._tensor(memory[at.start], at) for name, at in call.buffers.items()}, memory

    def download(self, call: Call, memory: dict[int, Any]) -> None:
        # The kernel may have used streams of its own.
        self._module.synchronize()
        for start, data in regions(call).items():
            self._torch.from_numpy(data).copy_(memory[start])

    def _tensor(self, memory: Any, buffer: Buffer) -> Any:
        dtype = getattr(self._torch, buffer.dtype, None)
        if dtype is None:
            raise UnsupportedError(f"PyTorch {self._torch.__version__} has no {buffer.dtype}")
        strides = [stride // dtype.itemsize for stride in buffer.byte_strides]
        try:
            elements = memory.view(dtype)
        except TypeError as error:
            raise UnsupportedError(f"PyTorch has no {buffer.dtype} on {self._device}: {error}") from None
        return elements.as_strided(buffer.shape, strides, (buffer.offset - buffer.start) // dtype.itemsize)


def _has_zones(buffer: Buffer) -> bool:
    """A tensor that lies against a guard page has no zone on that side."""
    last = sum(
        max(size - 1, 0) * stride for size, stride in zip(buffer.shape, buffer.byte_strides, strict=True)
    )
    return 0 < buffer.offset - buffer.start <= buffer.stop - buffer.offset - last


def accelerator() -> str | None:
    """The kind of accelerator that PyTorch finds here, such as `cuda` or `mps`."""
    found = require("torch", "torch").accelerator
    return str(found.current_accelerator().type) if found.is_available() else None
