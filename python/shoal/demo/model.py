"""A GPT that predicts the next byte."""

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 48

_VOCABULARY = 256
_WIDTH = 96
_HEADS = 4
_LAYERS = 2


def _attention_bias(length: int) -> torch.Tensor:
    """Causal, and each head prefers near bytes (ALiBi). Learned positions take longer to train."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    slopes = 2 * 3.0 ** -torch.arange(_HEADS).view(1, -1, 1, 1)
    return (-slopes * distance).masked_fill(distance < 0, -torch.inf)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.projection = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.ReLU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.query_key_value(x).unflatten(-1, (3, _HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        bias = _attention_bias(x.shape[1])
        attended = functional.scaled_dot_product_attention(query, key, value, bias)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(x)
        return result


class Gpt(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Embedding(_VOCABULARY, _WIDTH),
            *(Block() for _ in range(_LAYERS)),
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, _VOCABULARY),
        )

    @torch.no_grad()
    def generate(self, prompt: bytes, length: int, temperature: float = 0.6) -> bytes:
        """Returns the prompt followed by `length` more bytes."""
        tokens = list(prompt)
        for _ in range(length):
            logits = self(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
            tokens.append(int(torch.multinomial((logits / temperature).softmax(0), 1)))
        return bytes(tokens)
