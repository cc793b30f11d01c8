"""The three models, the ways in which they are called, and their inputs."""

import copy
from functools import cache
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

HUB_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet18": "timm/resnet18.a1_in1k",
}
TOKENS = 24
PREFILL = 16
IMAGE_SIDE = 64
CUT_BLOCKS = 2

TEXT = (
    "The ferry left the harbour at six, an hour before the fog lifted. On deck, two engineers argued about a "
    "bridge that neither had seen, while a child counted the gulls and lost her place at forty. The captain "
    "had made the crossing 3,000 times. He knew where the sandbank moved in winter, which buoys had drifted, "
    "and how long the tea took to cool. By noon the island was in sight: a church, a row of white houses, "
    "and a field of sheep that ran down to the water. Nobody was waiting on the pier except the postman, who "
    "wanted to know why the boat was late. It was not late, said the captain; the island's clock was fast, "
    "and had been since 1987. They shook hands, unloaded eleven crates of flour and a piano, and agreed to "
    "settle the matter on Thursday. On the way back the wind turned north, the engineers fell asleep, and "
    "the child began again from one."
)

Inputs = tuple[Any, ...] | dict[str, Any]


class TwoSteps(nn.Module):
    """Reads a prompt and then the rest through a key-value cache, so each module is called twice."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids: Tensor) -> Tensor:
        past = transformers.DynamicCache()
        self.decoder(input_ids[:, :PREFILL], past)
        return self.decoder(input_ids[:, PREFILL:], past)[0]


class SentenceEmbedding(nn.Module):
    """The mean over a sentence's tokens, of length one."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.bert = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        states = self.bert(input_ids, attention_mask, token_type_ids)[0]
        kept = attention_mask[..., None].to(states.dtype)
        return nn.functional.normalize((states * kept).sum(1) / kept.sum(1))


@cache
def load(name: str, *, cut: bool = False, head: bool = True, attention: str = "sdpa") -> nn.Module:
    """In float32, and shared, so copy it before any change. `cut` keeps a transformer's first blocks."""
    if name == "resnet18":
        return timm.create_model(f"hf-hub:{HUB_NAMES[name]}", pretrained=True).eval()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(HUB_NAMES[name])
    if cut:
        config.num_hidden_layers = CUT_BLOCKS
    auto = transformers.AutoModelForCausalLM if name == "distilgpt2" and head else transformers.AutoModel
    return auto.from_pretrained(
        HUB_NAMES[name], config=config, dtype=torch.float32, attn_implementation=attention
    ).eval()


def converted(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    return copy.deepcopy(model).to(dtype)


@cache
def _tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(HUB_NAMES[name])


def sample_inputs(name: str, dtype: torch.dtype, seed: int, tokens: int = TOKENS) -> Inputs:
    random = torch.Generator().manual_seed(seed)
    if name == "resnet18":
        # Smooth shapes under fine grain, with the spread of a normalised photograph.
        coarse = torch.randn(2, 3, 8, 8, generator=random)
        images = nn.functional.interpolate(coarse, size=IMAGE_SIDE, mode="bicubic")
        return ((images + 0.2 * torch.randn(images.shape, generator=random)).to(dtype),)
    words = TEXT.split()
    first, second = torch.randint(len(words), (2,), generator=random).tolist()
    long, short = " ".join(words[first:] + words[:first]), " ".join((words * 2)[second : second + 8])
    encode = {"max_length": tokens, "truncation": True, "return_tensors": "pt"}
    if name == "minilm":
        return dict(_tokenizer(name)([long, short], padding=True, **encode))
    return {"input_ids": _tokenizer(name)(long, **encode)["input_ids"]}


def after_prefill(decoder: nn.Module, input_ids: Tensor) -> Inputs:
    """The last tokens, and a cache that holds the others."""
    past = transformers.DynamicCache()
    with torch.no_grad():
        decoder(input_ids[:, :PREFILL], past)
    return input_ids[:, PREFILL:], past
