"""Small models, and ways to port them."""

import copy
import types

import ulpwatch
from tests.conftest import oracle

torch = oracle("torch")
nn, functional = torch.nn, torch.nn.functional
WIDTH = 16


class Cache:
    def __init__(self):
        self.keys = {}

    def update(self, layer, new):
        self.keys[layer] = torch.cat([self.keys[layer], new], 1) if layer in self.keys else new
        return self.keys[layer]


class Attention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.qkv, self.proj = layer, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask=None, cache=None, scale=0.25):
        q, kv = self.qkv(x).split([WIDTH, 2 * WIDTH], -1)
        k, v = (kv if cache is None else cache.update(self.layer, kv)).chunk(2, -1)
        scores = q @ k.mT * scale
        weights = (scores if mask is None else scores + mask).softmax(-1)
        return self.proj(weights @ v), weights


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(WIDTH), Attention(layer)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x, mask, cache):
        x = x + self.attn(self.norm(x), mask=mask, cache=cache)[0]
        return x + self.mlp(x)


class Transformer(nn.Module):
    masked = float("-inf")

    def __init__(self, layers=1):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(20, WIDTH), nn.ModuleList(map(Block, range(layers)))
        self.head = nn.Linear(WIDTH, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, cache=None):
        x, past = self.embed(tokens), cache.keys[0].shape[1] if cache and cache.keys else 0
        mask = torch.full((x.shape[1], past + x.shape[1]), self.masked, dtype=x.dtype).triu(past + 1)
        for block in self.blocks:
            x = block(x, mask, cache)
        return {"logits": self.head(x), "cache": cache}


class Residual(nn.Module):
    """Works in place, and calls its activation twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
        for values in self.bn.state_dict().values():
            values.uniform_(0.5, 2) if values.is_floating_point() else None

    def forward(self, x):
        y = self.act(self.bn(self.conv(x)))
        y = y * 2
        y += x
        return self.act(y)


def tokens(length=8):
    return torch.randint(20, (2, length))


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def ported(reference, dtype="float32", **forwards):
    """A copy in which these modules have another `forward`. `blocks_0` stands for `blocks.0`."""
    port = copy.deepcopy(reference).to(getattr(torch, dtype))
    for name, forward in forwards.items():
        module = port.get_submodule(name.replace("_", ".").removeprefix("root"))
        module.forward = types.MethodType(forward, module)
    return port


def dumps_of(model, *inputs, only=lambda module: True):
    dumps = {}

    def keep(name, output):
        dumps[name] = copy.deepcopy(output)

    port = copy.deepcopy(model)
    for name, module in port.named_modules():
        if only(module):
            module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
    with torch.no_grad():
        port(*inputs)
    return dumps


def failures(report):
    return [name for name, part in report.to_dict()["parts"].items() if part["status"] == "failed"]


def first_finding(report):
    return report.to_dict()["findings"][0]


def warnings_of(report):
    return {warning["code"]: warning["message"] for warning in report.to_dict()["warnings"]}


def assert_passes(model, inputs, reference=None, **options):
    report = ulpwatch.assert_model(model, inputs, reference, **options)
    assert (report.status, report.to_dict()["first_failure"]) == ("passed", None)
    return report
