"""The three drafters as their releases describe them, from transformers' layers, in float32.

Each takes the tokens up to the one that the trunk has not run yet, and the drafts that are taken
to follow it. It returns the logits for each draft. Nothing is cached, and rows are numbered as in
the releases.
"""

import torch
import torch.nn.functional as F
from mlx.utils import tree_flatten
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.hy_v4 import modeling_hy_v4 as hy4

from tests.oracle import state_dict, to_torch, transformers_config, transformers_model


class Reference:
    def __init__(self, model, raw):
        self.raw, self.trunk = raw, transformers_model(model, raw)
        self.embed, self.head = self.trunk.model.embed_tokens, self.trunk.lm_head
        self.stages = [dict(tree_flatten(layer.parameters())) for layer in model.drafter.layers]
        self.config = transformers_config(raw | self.ONE_LAYER)
        self.config._attn_implementation = "eager"
        self.layers = [self.load(stage) for stage in self.stages]

    def load(self, stage):
        weights = state_dict(self.raw["model_type"], {f"0.{k}": v for k, v in stage.items()})
        weights = {name.removeprefix("0."): value for name, value in weights.items()}
        layer = self.LAYER(self.config, 0).eval()
        missing = layer.load_state_dict(weights, strict=False).missing_keys
        assert all("_hc." in name and self.LAYER is hy4.HYV4DecoderLayer for name in missing)
        return layer

    def weight(self, name, stage=0):
        return to_torch(self.stages[stage][f"{name}.weight"])

    def norm(self, name, x, stage=0):
        return F.rms_norm(x, x.shape[-1:], self.weight(name, stage), self.config.rms_norm_eps)

    def run_trunk(self, tokens):
        """Each block's streams, and the final hidden state."""
        streams = []
        hooks = [
            layer.register_forward_hook(lambda _, __, output: streams.append(output))
            for layer in self.trunk.model.layers
        ]
        hidden = self.trunk.model(torch.tensor([tokens])).last_hidden_state
        for hook in hooks:
            hook.remove()
        return streams, hidden


class Deepseek(Reference):
    LAYER = deepseek.DeepseekV4DecoderLayer
    ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}  # noqa: RUF012

    def attention_inputs(self, seen):
        positions = torch.arange(len(seen))[None]
        angles = self.trunk.model.rotary_emb(seen.float(), positions, layer_type="main")
        mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]
        return {
            "position_embeddings": {"main": angles},
            "position_ids": positions,
            "attention_mask": {"sliding_attention": mask},
        }

    def logits(self, streams):
        head = deepseek.DeepseekV4HyperHead(self.config)
        last = self.stages[-1]
        head.load_state_dict(
            {f"hc_{name}": to_torch(last[f"hc_head.{name}"]) for name in ("fn", "base", "scale")}
        )
        return self.head(self.norm("norm", head(streams), -1))[0]


class DeepseekMtp(Deepseek):
    @torch.no_grad()
    def __call__(self, tokens, drafts):
        h, logits = self.run_trunk(tokens[:-1])[0][-1], []
        for depth in range(len(drafts)):
            e = self.embed(torch.tensor([tokens[1:] + drafts[:depth]]))
            x = self.norm("hnorm", h) @ self.weight("h_proj").T
            x = x + (self.norm("enorm", e) @ self.weight("e_proj").T)[:, :, None]
            age = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
            seen = (age >= 0) & (age < self.config.sliding_window)
            y = self.layers[0](x, **self.attention_inputs(seen))
            logits.append(self.logits(y)[-1])
            h = torch.cat([h, y[:, -1:]], dim=1)
        return torch.stack(logits)


class DSpark(Deepseek):
    @torch.no_grad()
    def __call__(self, tokens, drafts):
        streams, size, done = self.run_trunk(tokens[:-1])[0], 5, len(tokens) - 1
        means = [streams[layer].mean(dim=2) for layer in self.raw["dspark_target_layer_ids"]]
        context = self.norm("main_norm", torch.cat(means, dim=-1) @ self.weight("main_proj").T)
        block = [tokens[-1]] + [self.raw["dspark_noise_token_id"]] * (size - 1)
        x = self.embed(torch.tensor([block]))[:, :, None].repeat(1, 1, self.config.hc_mult, 1)
        seen = torch.arange(done + size) >= done - self.config.sliding_window

        def after_context(_, args, kwargs):
            both = torch.cat([context, kwargs["hidden_states"]], dim=1)
            return args, kwargs | {"hidden_states": both}

        for layer in self.layers:
            with (
                layer.self_attn.register_forward_pre_hook(after_context, with_kwargs=True),
                layer.self_attn.register_forward_hook(lambda _, __, out: (out[0][:, done:], None)),
            ):
                x = layer(x, **self.attention_inputs(seen.expand(done + size, -1)))
        first, second = (self.weight(f"markov_head.markov_w{n}", -1) for n in (1, 2))
        return self.logits(x)[: len(drafts)] + first[[tokens[-1], *drafts[:-1]]] @ second.T


class Hy4Mtp(Reference):
    LAYER = hy4.HYV4DecoderLayer
    ONE_LAYER = {"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["sparse"]}  # noqa: RUF012

    @torch.no_grad()
    def __call__(self, tokens, drafts):
        (layer,), h, logits = self.layers, self.run_trunk(tokens[:-1])[1], []
        for depth in range(len(drafts)):
            e = self.embed(torch.tensor([tokens[1:] + drafts[:depth]]))
            x = torch.cat([self.norm("enorm", e), self.norm("hnorm", h)], dim=-1)
            x = x @ self.weight("eh_proj").T
            positions = torch.arange(x.shape[1])[None]
            attended, *_ = layer.self_attn(
                hidden_states=layer.input_layernorm(x),
                attention_mask=hy4.create_compression_mask(
                    config=self.config, inputs_embeds=x, attention_mask=None, cache=None
                ),
                position_ids=positions,
                position_embeddings=self.trunk.model.rotary_emb(x, position_ids=positions),
            )
            x = x + attended
            g = self.norm("final_layernorm", x + layer.mlp(layer.post_attention_layernorm(x)))
            logits.append(self.head(g)[0, -1])
            h = torch.cat([h, g[:, -1:]], dim=1)
        return torch.stack(logits)


REFERENCES = {
    ("deepseek_v4", "mtp"): DeepseekMtp,
    ("deepseek_v4", "dspark"): DSpark,
    ("hy_v4", "mtp"): Hy4Mtp,
}
