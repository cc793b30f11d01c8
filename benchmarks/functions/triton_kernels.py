"""Correct Triton kernels, forward and backward. Each program takes 16 whole rows."""

import torch
import triton
import triton.language as tl

from benchmarks.functions.kernel import TILE, Kernel

# The interpreter truncates when it converts to bfloat16, where a GPU rounds to nearest.
DTYPES = (torch.float32, torch.float16)


@triton.jit
def _tile(m, n, height: tl.constexpr, width: tl.constexpr):
    rows = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    columns = tl.arange(0, width)[None, :]
    return rows, columns, rows * n + columns, (rows < m) & (columns < n)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _row_sum(x):
    return tl.sum(x, 1)[:, None]


@triton.jit
def _norm_forward(
    x_ptr, w_ptr, b_ptr, y_ptr, mean_ptr, rstd_ptr, eps, centre: tl.constexpr,
    m, n, height: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    rows, columns, offsets, mask = _tile(m, n, height, width)
    x = _load(x_ptr + offsets, mask)
    if centre:
        mean = _row_sum(x) / n
        tl.store(mean_ptr + rows, mean, mask=rows < m)
        x = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(_row_sum(x * x) / n + eps)
    tl.store(rstd_ptr + rows, rstd, mask=rows < m)
    y = x * rstd * _load(w_ptr + columns, columns < n)
    if centre:
        y += _load(b_ptr + columns, columns < n)
    tl.store(y_ptr + offsets, y, mask=mask)


@triton.jit
def _norm_backward(
    dy_ptr, x_ptr, w_ptr, mean_ptr, rstd_ptr, dx_ptr, dw_ptr, db_ptr, centre: tl.constexpr,
    m, n, height: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    rows, columns, offsets, mask = _tile(m, n, height, width)
    dy, rstd = _load(dy_ptr + offsets, mask), _load(rstd_ptr + rows, rows < m)
    x_hat = (_load(x_ptr + offsets, mask) - _load(mean_ptr + rows, rows < m)) * rstd
    weighted = dy * _load(w_ptr + columns, columns < n)
    dx = weighted - x_hat * (_row_sum(weighted * x_hat) / n)
    if centre:
        dx -= _row_sum(weighted) / n
        tl.atomic_add(db_ptr + columns, tl.sum(dy, 0)[None, :], mask=columns < n)
    tl.atomic_add(dw_ptr + columns, tl.sum(dy * x_hat, 0)[None, :], mask=columns < n)
    tl.store(dx_ptr + offsets, dx * rstd, mask=mask)


@triton.jit
def _swiglu_forward(gate_ptr, up_ptr, y_ptr, m, n, height: tl.constexpr, width: tl.constexpr):
    _, _, offsets, mask = _tile(m, n, height, width)
    gate = _load(gate_ptr + offsets, mask)
    tl.store(y_ptr + offsets, gate * tl.sigmoid(gate) * _load(up_ptr + offsets, mask), mask=mask)


@triton.jit
def _swiglu_backward(
    dy_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, m, n, height: tl.constexpr, width: tl.constexpr
):
    _, _, offsets, mask = _tile(m, n, height, width)
    dy, gate = _load(dy_ptr + offsets, mask), _load(gate_ptr + offsets, mask)
    sigmoid = tl.sigmoid(gate)
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(dgate_ptr + offsets, dy * _load(up_ptr + offsets, mask) * slope, mask=mask)
    tl.store(dup_ptr + offsets, dy * gate * sigmoid, mask=mask)


@triton.jit
def _softmax_forward(x_ptr, y_ptr, m, n, height: tl.constexpr, width: tl.constexpr):
    _, columns, offsets, mask = _tile(m, n, height, width)
    x = tl.where(columns < n, _load(x_ptr + offsets, mask), -float("inf"))
    exponentials = tl.exp(x - tl.max(x, 1)[:, None])
    tl.store(y_ptr + offsets, exponentials / _row_sum(exponentials), mask=mask)


@triton.jit
def _softmax_backward(dy_ptr, y_ptr, dx_ptr, m, n, height: tl.constexpr, width: tl.constexpr):
    _, _, offsets, mask = _tile(m, n, height, width)
    y = _load(y_ptr + offsets, mask)
    products = y * _load(dy_ptr + offsets, mask)
    tl.store(dx_ptr + offsets, products - y * _row_sum(products), mask=mask)


@triton.jit
def _cross_entropy_forward(
    x_ptr, target_ptr, loss_ptr, logsumexp_ptr, smoothing, m, n, height: tl.constexpr, width: tl.constexpr
):
    rows, columns, offsets, mask = _tile(m, n, height, width)
    x, target = _load(x_ptr + offsets, mask), tl.load(target_ptr + rows, mask=rows < m, other=-1)
    padded = tl.where(columns < n, x, -float("inf"))
    peak = tl.max(padded, 1)[:, None]
    logsumexp = peak + tl.log(_row_sum(tl.exp(padded - peak)))
    chosen = _row_sum(tl.where(columns == target, x, 0.0))
    loss = logsumexp - (1 - smoothing) * chosen - smoothing * _row_sum(x) / n
    tl.store(loss_ptr + rows, tl.where(target >= 0, loss, 0.0), mask=rows < m)
    tl.store(logsumexp_ptr + rows, logsumexp, mask=rows < m)


@triton.jit
def _cross_entropy_backward(
    dloss_ptr, x_ptr, target_ptr, logsumexp_ptr, dx_ptr, smoothing,
    m, n, height: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    rows, columns, offsets, mask = _tile(m, n, height, width)
    target = tl.load(target_ptr + rows, mask=rows < m, other=-1)
    dx = tl.exp(_load(x_ptr + offsets, mask) - _load(logsumexp_ptr + rows, rows < m)) - smoothing / n
    dx = tl.where(columns == target, dx - (1 - smoothing), dx) * _load(dloss_ptr + rows, rows < m)
    tl.store(dx_ptr + offsets, tl.where(target >= 0, dx, 0.0), mask=mask)


def _launch(kernel, shape, *arguments):
    m, n = shape
    kernel[(triton.cdiv(m, TILE),)](*arguments, m, n, TILE, triton.next_power_of_2(n))


def _floats(beside, count):
    return beside.new_zeros(count, dtype=torch.float32)


class TritonKernel(Kernel):
    def load(self, x):
        return x.contiguous()


class RmsNorm(TritonKernel):
    centre = False

    def forward(self, x, weight, eps, bias=None):
        y, mean, rstd = torch.empty_like(x), _floats(x, len(x)), _floats(x, len(x))
        _launch(_norm_forward, x.shape, x, weight, bias, y, mean, rstd, eps, self.centre)
        self.saved = x, weight, mean, rstd
        return y

    def backward(self, dy):
        dx, dweight, dbias = torch.empty_like(dy), _floats(dy, dy.shape[1]), _floats(dy, dy.shape[1])
        _launch(_norm_backward, dy.shape, dy, *self.saved, dx, dweight, dbias, self.centre)
        return {"x": dx, "weight": dweight, "bias": dbias}


class LayerNorm(RmsNorm):
    centre = True


class SwiGlu(TritonKernel):
    def forward(self, gate, up):
        self.saved, y = (gate, up), torch.empty_like(gate)
        _launch(_swiglu_forward, y.shape, gate, up, y)
        return y

    def backward(self, dy):
        dgate, dup = torch.empty_like(dy), torch.empty_like(dy)
        _launch(_swiglu_backward, dy.shape, dy, *self.saved, dgate, dup)
        return {"gate": dgate, "up": dup}


class Softmax(TritonKernel):
    def forward(self, x):
        self.saved = torch.empty_like(x)
        _launch(_softmax_forward, x.shape, x, self.saved)
        return self.saved

    def backward(self, dy):
        dx = torch.empty_like(dy)
        _launch(_softmax_backward, dy.shape, dy, self.saved, dx)
        return {"x": dx}


class CrossEntropy(TritonKernel):
    output_dtype = torch.float32

    def forward(self, logits, target, label_smoothing):
        loss, logsumexp = _floats(logits, len(logits)), _floats(logits, len(logits))
        _launch(_cross_entropy_forward, logits.shape, logits, target, loss, logsumexp, label_smoothing)
        self.saved, self.smoothing = (logits, target, logsumexp), label_smoothing
        return loss

    def backward(self, dloss):
        dlogits = torch.empty_like(self.saved[0])
        _launch(_cross_entropy_backward, dlogits.shape, dloss, *self.saved, dlogits, self.smoothing)
        return {"logits": dlogits}
