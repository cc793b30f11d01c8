"""A small transformer in PyTorch, and three versions of a port of it.

In this folder: ulpwatch model model.py:broken --reference model.py:reference --inputs model.py:tokens
"""

import torch
from torch import nn

VOCABULARY, WIDTH, HEADS, BLOCKS, LENGTH = 96, 64, 4, 2, 24


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


class TiledLinear(nn.Linear):
    """A matrix product in tiles of the sum's terms. A tile that is not full is lost."""

    def __init__(self, linear, tile):
        super().__init__(linear.in_features, linear.out_features)
        self.load_state_dict(linear.state_dict())
        self.tile = tile

    def forward(self, x):
        total = self.bias
        for start in range(0, self.in_features - self.tile + 1, self.tile):
            terms = slice(start, start + self.tile)
            total = total + x[..., terms] @ self.weight[:, terms].T
        return total


def reference():
    torch.manual_seed(0)
    return Transformer().eval()


def tokens():
    return torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))


def _port(tile):
    model = reference()
    model.blocks[0].down = TiledLinear(model.blocks[0].down, tile)
    return model


def port():
    return _port(tile=16)


def drifted():
    """It adds one term at a time, which is less accurate but not wrong."""
    return _port(tile=1)


def broken():
    """256 terms are no multiple of 48."""
    return _port(tile=48)
