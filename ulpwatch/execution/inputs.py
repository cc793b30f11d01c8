"""Makes the tensors that a plan describes, with the same values every time."""

import threading
from collections.abc import Callable

import numpy as np

from ulpwatch.cases.plan import CasePlan
from ulpwatch.inputs.generators import (
    GENERATORS,
    Stream,
    apply_hard_kind,
    generate,
    generate_indices,
    seeded_stream,
)
from ulpwatch.inputs.tensile import fill_pattern
from ulpwatch.inputs.tosa import tosa_input
from ulpwatch.kernel_calls import gradient_name, upstream_gradient
from ulpwatch.ops.base import BoundOp
from ulpwatch.ops.block_formats import Words
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.tensors.dtypes import FORMATS, Array, is_integer, widen
from ulpwatch.tensors.rounding import round_to

# Returns an uploaded tensor, given its id.
FetchTensor = Callable[[str], Array]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream = Stream()


_thread = _ThreadState()


def make_tensors(plan: CasePlan, fetch: FetchTensor) -> dict[str, Array]:
    return {name: make_tensor(plan, name, fetch) for name in (*plan.inputs, *plan.given)}


def make_tensor(plan: CasePlan, name: str, fetch: FetchTensor) -> Array:
    """An input, an upstream gradient, or one of `actual`, `expected` and `bound`."""
    case = plan.case
    if name not in case.inputs and name in plan.inputs:
        like = plan.inputs[name].type
        return upstream_gradient(name.removeprefix(gradient_name("")), like.shape, like.dtype.name)
    given, operand = {**case.inputs, **case.given_tensors}[name], {**plan.inputs, **plan.given}[name]
    dtype, bound_op = operand.type.dtype, plan.main.bound_op if plan.outputs else None
    if given.tensor:
        return fetch(given.tensor)
    if given.values is not None:
        return given.literal(dtype, operand.type.shape)
    stream = seeded_stream(
        case.name if case.seed is None else case.seed, name + plan.point.scope, _thread.stream
    )
    if given.init is None and is_integer(dtype) and (use := _use_as_indices(plan, name)):
        user, role = use
        limit = user.op.index_range(role, user.types)
        return generate_indices(operand.type, stream, limit, distinct=user.op.destination is not None)
    if given.init is None or given.init in GENERATORS:
        if bound_op and (words := _words_of(bound_op, name)):
            # Small random words would leave their high elements zero, and hide a kernel's misreading.
            elements = words.unpacked_type(operand.type)
            return words.packed(
                generate(given.init or "normal", elements, stream, given.scale, given.offset), dtype
            )
        tensor = generate(given.init or "normal", operand.type, stream, given.scale, given.offset)
        if plan.point.hard_values is None or dtype not in FORMATS:
            return tensor
        return apply_hard_kind(plan.point.hard_values, tensor, stream, name == plan.first_input)
    if bound_op and given.init == "tosa":
        tensor = tosa_input(bound_op, name, plan.main.operand.type.dtype, plan.point.dims["data_set"])
    else:
        tensor = fill_pattern(given.init, dtype, operand.layout, stream)
    scale, offset = 1.0 if given.scale is None else given.scale, given.offset or 0.0
    with np.errstate(all="ignore"):
        return (
            tensor
            if (scale, offset) == (1, 0)
            else round_to(np.asarray(widen(tensor) * scale + offset), dtype)
        )


def _words_of(bound_op: BoundOp, name: str) -> Words | None:
    return bound_op.op.words_of(name, bound_op.types) if isinstance(bound_op.op, ScaledMatmul) else None


def _use_as_indices(plan: CasePlan, name: str) -> tuple[BoundOp, str] | None:
    """The first op that takes this input as indices, and the name of that input in the op."""
    uses = [(plan, name)] if plan.outputs else []
    uses += [
        (node, role)
        for node in plan.members.values()
        for role, x in node.case.inputs.items()
        if x.tensor == name
    ]
    for user, role in uses:
        if user.main.bound_op and role in user.main.bound_op.op.index_inputs:
            return user.main.bound_op, role
    return None
