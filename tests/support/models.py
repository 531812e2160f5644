"""Small models of several kinds. Each has `batch(generator)`, and its forward returns the loss."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class MLP(nn.Module):
    """Sizes that no world size divides, with a one-element and a 0-dim parameter."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(7, 33)
        self.blocks = nn.ModuleList(nn.Linear(33, 33) for _ in range(3))
        self.head = nn.Linear(33, 1)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def batch(self, generator):
        inputs = torch.randn(8, 7, generator=generator)
        return inputs, inputs.sum(1, keepdim=True).sin()

    def hidden(self, hidden):
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return hidden

    def forward(self, inputs, targets):
        return F.mse_loss(self.head(self.hidden(self.first(inputs).tanh())) * self.gain, targets)


class Irregular(MLP):
    """A frozen layer, one that is never used, an empty parameter, and blocks that each batch picks for itself."""

    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)
        self.unused = nn.Linear(5, 5)
        self.empty = nn.Parameter(torch.zeros(0, 3))

    def hidden(self, hidden):
        chosen = self.blocks[int(hidden[0, 0].float() * 1000) % 3]
        return hidden + chosen(hidden).tanh() + self.empty.sum()


class Recomputed(MLP):
    """One block twice under reentrant checkpointing, so that its gradient arrives twice."""

    def hidden(self, hidden):
        for index, reentrant in (0, True), (1, False), (0, True), (2, True):
            hidden = hidden + checkpoint(self.blocks[index], hidden, use_reentrant=reentrant).tanh()
        return hidden


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 9, 3, bias=False), nn.BatchNorm2d(9), nn.Tanh(), nn.Conv2d(9, 5, 3), nn.Flatten(),
            nn.Linear(20, 4),
        )  # fmt: skip
        self.to(memory_format=torch.channels_last)

    def batch(self, generator):
        images = torch.randn(6, 3, 6, 6, generator=generator)
        return images, images[:, 0, 0, :4].argmax(1)

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images), labels)


class Recurrent(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(19, 10, sparse=sparse)
        self.lstm = nn.LSTM(10, 11, batch_first=True)
        self.head = nn.Linear(11, 19)

    def batch(self, generator):
        return (torch.randint(19, (4, 5), generator=generator),)

    def forward(self, tokens):
        # oneDNN's LSTM fails under autocast on a CPU without AVX-512.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            hidden, _ = self.lstm(self.embedding(tokens))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())


class Llama(nn.Module):
    """transformers' Llama with its head tied to its embedding, counting upwards."""

    def __init__(self, width=32, layers=2):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        config = LlamaConfig(
            vocab_size=61, hidden_size=width, intermediate_size=2 * width + 6, num_hidden_layers=layers,
            num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False,
        )  # fmt: skip
        self.llama = LlamaForCausalLM(config)

    def batch(self, generator):
        return ((torch.randint(61, (2, 1), generator=generator) + torch.arange(12)) % 61,)

    def forward(self, tokens):
        return self.llama(tokens, labels=tokens).loss
