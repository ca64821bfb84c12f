"""A small trained mixture of experts, run by transformers in float32, a layer at a time."""

import copy
import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.converter.calibrate.text import Encoder

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Granite has no BOS token. Without a fixed opening, whatever token comes first has to become the
# attention sink, and the few passages where rounding prevents that would decide the mean.
OPENING = "<|start_of_role|>assistant<|end_of_role|>"


class Rounded(NamedTuple):
    """The values that a format holds, in float16, and the bytes that it takes."""

    values: torch.Tensor
    nbytes: int


Layer = dict[str, Rounded]  # by "gate", "up" and "down"; empty for the source's


class Granite:
    """Passages are lists of token ids, of one length. Hidden states are [passages, L, width]."""

    def __init__(self):
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, experts_implementation="eager"
        ).requires_grad_(False)
        self.config, self.trunk, self.head = model.config, model.model, model.lm_head.float()
        self.encode = Encoder(LocalFiles(folder), self.config.vocab_size)
        self.opening, self.layers = self.encode(OPENING), self.config.num_hidden_layers
        # One layer at a time is in float32, which halves the memory.
        self.block = functools.lru_cache(1)(lambda n: copy.deepcopy(self.trunk.layers[n]).float())

    def experts(self, layer):
        """Gate, up and down, each [experts, rows, width]."""
        bank = self.block(layer).block_sparse_moe.experts
        gate, up = bank.gate_up_proj.chunk(2, 1)
        return {"gate": gate, "up": up, "down": bank.down_proj}

    def embed(self, passages, opened=True):
        tokens = torch.tensor([self.opening + ids if opened else ids for ids in passages])
        return self.trunk.embed_tokens(tokens).float() * self.trunk.embedding_multiplier

    def attend(self, layer, hidden):
        """The hidden states after a layer's attention."""
        block = self.block(layer)
        rope = self.trunk.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
        out, _ = block.self_attn(block.input_layernorm(hidden), position_embeddings=rope)
        return hidden + out * block.residual_multiplier

    def route(self, layer, hidden):
        """The experts' inputs [tokens, width], and each token's chosen experts and weights."""
        block = self.block(layer)
        x = block.post_attention_layernorm(hidden).flatten(0, 1)
        _, weights, chosen = block.block_sparse_moe.router(x)
        return x, chosen, weights

    def mix(self, layer, hidden, rounded: Layer):
        """The hidden states after a layer's experts."""
        block, weights = self.block(layer), {}
        if rounded:
            gate, up, down = (rounded[name].values for name in ("gate", "up", "down"))
            weights = {"gate_up_proj": torch.cat([gate, up], 1).float(), "down_proj": down.float()}
        bank = block.block_sparse_moe.experts
        out = torch.func.functional_call(bank, weights, self.route(layer, hidden))
        return hidden + out.view(hidden.shape) * block.residual_multiplier

    def finish(self, hidden):
        """What the head reads."""
        return self.trunk.norm(hidden) / self.config.logits_scaling

    def before(self, first, passages):
        """The source's hidden states before the layer `first`."""
        hidden = self.embed(passages)
        for layer in range(first):
            hidden = self.mix(layer, self.attend(layer, hidden), {})
        return hidden

    def run(self, first, hidden, layers: Iterable[Layer]):
        """What the head reads after the opening, with those rounded `layers` from `first` on."""
        for layer, rounded in enumerate(layers, first):
            hidden = self.mix(layer, self.attend(layer, hidden), rounded)
        return self.finish(hidden)[:, len(self.opening) :]

    def kl(self, source, rounded):
        """Each passage's mean KL, from what `run` gives for the source and for a rounded model."""
        scores = []
        for p, q in zip(source, rounded, strict=True):
            p, q = (self.head(each).log_softmax(-1) for each in (p, q))
            scores.append((p.exp() * (p - q)).sum(-1).mean().item())
        return scores
