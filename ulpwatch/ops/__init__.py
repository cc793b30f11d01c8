"""The ops, by name. An op gives a float64 reference and a model of a correct kernel's error.

To add one, subclass `base.Op` (or `elementwise.Unary`) in the module for its kind, and list it in
`_BUILT_IN`. docs/reference/ops.md defines each. `tiles` cuts a large one by its `input_axes`.
"""

from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, look_up, unknown, within
from ulpwatch.ops.activations import ACTIVATIONS, Glu
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.base import BoundOp, Op, Types
from ulpwatch.ops.convolution import Conv2d
from ulpwatch.ops.elementwise import FUNCTIONS, PIECEWISE, Add, Mul
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import Matmul, MulMat, MulMatId
from ulpwatch.ops.movement import Cont, GetRows, PadReflect1d, SetRows
from ulpwatch.ops.normalisation import LayerNorm, RmsNorm, SoftMax, Softmax
from ulpwatch.ops.quantize import Quantize
from ulpwatch.ops.reductions import Mean, Prod, Sum, SumRows
from ulpwatch.ops.rope import Rope
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.registry import Registry
from ulpwatch.tensors.dtypes import is_complex, is_integer

_BUILT_IN: list[type[Op]] = [
    Matmul,
    Gemm,
    ScaledMatmul,
    Quantize,
    MulMat,
    MulMatId,
    Conv2d,
    Sum,
    Prod,
    SumRows,
    Mean,
    Softmax,
    SoftMax,
    RmsNorm,
    LayerNorm,
    Add,
    Mul,
    Attention,
    Rope,
    Glu,
    PadReflect1d,
    Cont,
    GetRows,
    SetRows,
    *FUNCTIONS,
    *ACTIVATIONS,
    *PIECEWISE,
]
OPS = Registry("ulpwatch.ops", {op.name: op for op in _BUILT_IN})


def parse_op(name: object, params: object) -> Op:
    """The op of this name, with its parameters validated."""
    with within("op"):
        op = look_up("op", name, OPS)
    with within("params"):
        return op.parse(params)


def bind_op(op: Op, types: Types, precision: Precision) -> BoundOp:
    """Binds `op` to inputs of these types. Raises InputError if it cannot take them."""
    known = op.inputs + op.optional_inputs
    with within("inputs"):
        for name, tensor in types.items():
            if name not in known:
                raise InputError(unknown(f"{op.name} input", name, known))
            if name in op.index_inputs and not is_integer(tensor.dtype):
                raise InputError(f"indices must be integers, not {tensor.dtype.name}", name)
            if is_complex(tensor.dtype) and not op.polynomial:
                raise InputError(f"{op.name} takes real numbers, not {tensor.dtype.name}", name)
        if missing := [name for name in op.inputs if name not in types]:
            raise InputError(f"{op.name} needs the input {missing[0]!r}")
        shape = op.output_shape(types)
    ordered = {name: types[name] for name in known if name in types}
    return BoundOp(op, ordered, op.precision(types, precision), shape)
