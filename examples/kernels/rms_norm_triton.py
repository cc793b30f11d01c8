"""RMS normalisation in Triton, forward and backward. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl


def reference(x, weight, eps=1e-6):
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * rstd * weight).to(x.dtype)


@triton.jit
def forward_row(x_ptr, w_ptr, y_ptr, rstd_ptr, n, eps, block: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, block)
    offsets, mask = row * n + columns, columns < n
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / n + eps)
    tl.store(rstd_ptr + row, rstd)
    tl.store(y_ptr + offsets, x * rstd * w, mask=mask)


@triton.jit
def backward_row(dy_ptr, x_ptr, w_ptr, rstd_ptr, dx_ptr, dw_ptr, n, block: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, block)
    offsets, mask = row * n + columns, columns < n
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + row)
    x_hat = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32) * rstd
    dx = rstd * (dy * w)
    tl.store(dx_ptr + offsets, dx, mask=mask)
    tl.store(dw_ptr + offsets, dy * x_hat, mask=mask)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        x, weight = x.contiguous(), weight.contiguous()
        rows, n = x.shape[:-1].numel(), x.shape[-1]
        y, rstd = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        forward_row[(rows,)](x, weight, y, rstd, n, eps, triton.next_power_of_2(n))
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        rows, n = len(rstd), x.shape[-1]
        dx, dw = torch.empty_like(x), x.new_empty(rows, n, dtype=torch.float32)
        backward_row[(rows,)](dy.contiguous(), x, weight, rstd, dx, dw, n, triton.next_power_of_2(n))
        return dx, dw.sum(0).to(weight.dtype), None


def kernel(x, weight, eps=1e-6):
    return RmsNorm.apply(x, weight, eps)
