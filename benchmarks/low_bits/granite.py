"""A small trained mixture of experts, run by transformers in float32, a layer at a time."""

from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.converter.calibrate.text import Encoder

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGE = 512


class Rounded(NamedTuple):
    """The values that a format holds, and the bytes that it takes."""

    values: torch.Tensor
    nbytes: int


class Granite:
    """Hidden states are [passages, PASSAGE, width].

    A rounded model is a dictionary of `Rounded` for each layer, and one more for the head. Its keys
    are "gate", "up" and "down" for the experts, or else the names of a layer's parameters.
    """

    def __init__(self):
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
        self.model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        ).requires_grad_(False)
        self.encode = Encoder(LocalFiles(folder), self.model.config.vocab_size)
        self.trunk, self.blocks = self.model.model, self.model.model.layers
        self.turns = self.trunk.rotary_emb(torch.zeros(1), torch.arange(PASSAGE)[None])

    def experts(self, layer):
        """Gate, up and down, each [experts, rows, width]."""
        bank = self.blocks[layer].block_sparse_moe.experts
        gate, up = bank.gate_up_proj.chunk(2, 1)
        return {"gate": gate, "up": up, "down": bank.down_proj}

    def embed(self, passages):
        return self.trunk.embed_tokens(torch.tensor(passages)) * self.trunk.embedding_multiplier

    def attend(self, layer, hidden, rounded):
        """The hidden states after a layer's attention."""
        block, prefix = self.blocks[layer], "self_attn."
        weights = {n.removeprefix(prefix): w.values for n, w in rounded.items() if prefix in n}
        x, options = block.input_layernorm(hidden), {"position_embeddings": self.turns}
        out, _ = torch.func.functional_call(block.self_attn, weights, x, options)
        return hidden + out * block.residual_multiplier

    def route(self, layer, hidden):
        """The experts' inputs [tokens, width], and each token's chosen experts and weights."""
        block = self.blocks[layer]
        x = block.post_attention_layernorm(hidden).flatten(0, 1)
        _, weights, chosen = block.block_sparse_moe.router(x)
        return x, chosen, weights

    def mix(self, layer, hidden, rounded):
        """The hidden states after a layer's experts."""
        block, weights = self.blocks[layer], {}
        if "down" in rounded:
            weights["gate_up_proj"] = torch.cat([rounded["gate"].values, rounded["up"].values], 1)
            weights["down_proj"] = rounded["down"].values
        bank = block.block_sparse_moe.experts
        out = torch.func.functional_call(bank, weights, self.route(layer, hidden))
        return hidden + out.view(hidden.shape) * block.residual_multiplier

    def finish(self, hidden):
        """What the head reads."""
        return self.trunk.norm(hidden) / self.model.config.logits_scaling

    def run(self, passages, rounded):
        """What the head reads, in the model whose layer n is `rounded(n)`."""
        hidden = self.embed(passages)
        for layer in range(len(self.blocks)):
            changed = rounded(layer)
            hidden = self.mix(layer, self.attend(layer, hidden, changed), changed)
        return self.finish(hidden)

    def kl(self, source, rounded, head=None):
        """Each passage's mean KL, from what `run` gives for the source and for a rounded model."""
        own, scores = self.model.lm_head.weight, []
        for p, q in zip(source, rounded, strict=True):
            p = (p @ own.T).log_softmax(-1)
            q = (q @ (own if head is None else head.values).T).log_softmax(-1)
            scores.append((p.exp() * (p - q)).sum(-1).mean().item())
        return scores
