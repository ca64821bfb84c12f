import mlx.core as mx
import pytest
import torch

from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model
from mlx_hyds.tools.inspection import inspect
from tests.oracle import to_mlx, to_torch, transformers_model


@pytest.mark.parametrize("model_type", CONFIGS)
@pytest.mark.parametrize("on_kernels", [False, True])
def test_every_output_is_transformers(model_type, on_kernels, request):
    if on_kernels:
        request.getfixturevalue("metal")
    model, tokens = tiny_model(model_type), random_tokens(131)
    reference, choices = transformers_model(model, CONFIGS[model_type]), []
    for name, module in reference.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(lambda _, __, chosen: choices.append(chosen))
    with torch.no_grad():
        theirs = reference.model(
            to_torch(tokens),
            output_hidden_states=True,
            output_attentions=True,
            output_router_logits=True,
        )
    ours = inspect(model, tokens)

    def assert_close(arrays, tensors):
        for array, tensor in zip(arrays, tensors, strict=True):
            assert relative_error(array, to_mlx(tensor)) < 1e-4

    assert_close([*ours.hidden_states[:-1], ours.last_hidden_state], theirs.hidden_states)
    # transformers has router logits for neither the hash layer nor the dense one.
    assert_close([layer.router_logits[0] for layer in ours.layers[1:]], theirs.router_logits)
    for layer, weights in zip(ours.layers, theirs.attentions, strict=True):
        # It also keeps a column of zeros for the group that is still open.
        assert not weights[..., layer.columns :].any()
        assert_close([layer.attentions], [weights[..., : layer.columns]])
    indexed = [1, 3] if model_type == "deepseek_v4" else [0, 1]
    for number, chosen in zip(indexed, choices, strict=True):
        assert mx.sort(ours.layers[number].chosen).tolist() == chosen.sort().values.tolist()


@pytest.mark.parametrize("model_type", CONFIGS)
def test_embeddings_are_read_as_transformers_reads_them(model_type):
    changes = {"num_hash_layers": 0}
    model = tiny_model(model_type, **changes)
    embeddings = mx.random.normal((2, 20, 64), key=mx.random.key(0))
    reference = transformers_model(model, CONFIGS[model_type] | changes)
    expected = to_mlx(reference(inputs_embeds=to_torch(embeddings)).logits)
    assert relative_error(inspect(model, None, embeddings).logits, expected) < 1e-4
