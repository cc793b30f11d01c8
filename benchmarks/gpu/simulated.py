"""A device that computes on the CPU, but is as strict as a GPU, and counts the bytes that leave it.

Its tensors claim to be on `meta`, the one other device that every build of PyTorch has.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
DEVICE = torch.device("meta")
_PRODUCTS = ("mm", "bmm", "mv", "dot", "addmm")
# These take tensors of both devices.
_CROSSING = ("copy_", "index", "index_put_", "_index_put_impl_")


class DeviceAssert(BaseException):
    """What an index out of range does on a GPU. The process cannot recover from it."""


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=DEVICE
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), options=None):
        return SimulatedGpu.current.__torch_dispatch__(op, types, args, options)

    def untyped_storage(self):
        return self.inner.untyped_storage()


class SimulatedGpu(TorchDispatchMode):
    current = None

    def __init__(self):
        super().__init__()
        self.downloaded = self.launches = 0
        # The size of the largest tensor that it has room for.
        self.room = 2**62
        SimulatedGpu.current = self

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), options=None):
        options, name = dict(options or {}), op._opname
        tensors = []
        _mapped(tensors.append, torch.Tensor, [args, list(options.values())])
        if any(type(x) not in (Held, torch.Tensor, torch.nn.Parameter) for x in tensors):
            return NotImplemented
        held, target = [x for x in tensors if isinstance(x, Held)], options.get("device")
        if not held and target != DEVICE:
            return op(*args, **options)
        if held and name not in _CROSSING and any(x.ndim for x in tensors if not isinstance(x, Held)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        if name in _PRODUCTS and not held[0].is_floating_point():
            raise RuntimeError(f'"{name}" not implemented for integers')
        options |= {"device": "cpu"} if target else {}
        inner_args, values = _mapped(lambda x: x.inner, Held, [args, list(options.values())])
        try:
            results = _as_on_a_gpu(op, inner_args, dict(zip(options, values, strict=True)))
        except (IndexError, RuntimeError) as error:
            if "out of" in str(error) and not op.is_view:
                raise DeviceAssert from error
            raise
        self.launches += not op.is_view
        if op._schema.is_mutable:
            self.downloaded += 0 if isinstance(args[0], Held) else args[0].nbytes
            return args[0]
        if target not in (None, DEVICE):
            self.downloaded += results.nbytes
            return results
        if not op.is_view and isinstance(results, torch.Tensor) and results.nbytes > self.room:
            raise torch.OutOfMemoryError("out of memory")
        return _mapped(Held, torch.Tensor, results)


def _as_on_a_gpu(op, args, options):
    """CUDA adds in another order, multiplies by a number's reciprocal, and lets integers divide by zero."""
    if op in (aten.mm.default, aten.bmm.default):
        return op(args[0].flip(-1), args[1].flip(-2))
    if op is aten.sum.dim_IntList and args[1] and args[0].is_floating_point():
        return op(args[0].flip(args[1]), *args[1:], **options)
    if op in (aten.div.Tensor, aten.div.Scalar) and not isinstance(args[1], torch.Tensor) and args[1]:
        return args[0] * (1 / args[1])
    if op.overloadpacket is aten.mean and args[0].numel():
        total = aten.sum(*args, **options)
        return total * (total.numel() / args[0].numel())
    try:
        return op(*args, **options)
    except RuntimeError as error:
        if "ZeroDivisionError" not in str(error):
            raise
        return op(args[0], args[1] + (args[1] == 0), **options)


def _mapped(change, kind, value):
    """PyTorch's own `tree_map` would take most of the tests' time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, kind, x) for x in value])
    return change(value) if isinstance(value, kind) else value
