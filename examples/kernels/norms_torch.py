"""RMS normalisation in PyTorch. A Triton kernel's launcher is written the same way."""

import torch


def rms_norm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rms_norm_in_place(x, weight, eps):
    """Returns the right answer, but leaves it in the caller's `x`."""
    return x.mul_(torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)).mul_(weight)
