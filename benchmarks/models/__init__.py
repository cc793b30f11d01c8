"""Correct and faulty ports of three pretrained models, for `verify_model`."""

import importlib

import torch

# timm and transformers import torchvision. Beside a CPU build of PyTorch, its CUDA build fails to import,
# for want of two detection ops that nothing here calls.
try:
    importlib.import_module("torchvision")
except RuntimeError:
    for _op in ("nms", "qnms"):
        torch.library.define(f"torchvision::{_op}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
