"""The final Hy4 as text: against transformers, and through the converter, loader and server."""

import json
import re
import shutil

import mlx.core as mx
import mlx_lm
import pytest
import torch
from huggingface_hub import ModelCard
from mlx.utils import tree_flatten
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import mlx_hyds
from devtools import hub_server
from devtools.hy4_final import SPARE, final_config, small_final, sparse_final, write_final
from devtools.releases import assert_same_arrays, load, read_checkpoint, save_checkpoint
from devtools.tiny import HY4, random_tokens, relative_error
from mlx_hyds.converter import report
from mlx_hyds.converter.plan.fit import plan_to_fit
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac
from mlx_hyds.models import read_config
from mlx_hyds.offload.streaming import kinds_of, stream_experts
from mlx_hyds.tools import first_run, pull
from mlx_hyds.tools.conversation import Conversation
from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL
from tests.models.test_parity import TOLERANCE, in_chunks
from tests.oracle import to_mlx, to_torch
from tests.server.serving import serving, user

CHUNKS = [1, 41, 7, 2, 1, 1]  # past the indexer's top-k
TOKENS = random_tokens(sum(CHUNKS))
GREETING = "Hello! I am a tiny sample model."
LICENCE = "Tencent Hy License 1.0"


def parameters(model):
    return dict(tree_flatten(model.parameters()))


def converted(source, folder, **options):
    mlx_hyds.convert(source, folder, quiet=True, **options)
    return folder


def transformers_model(fp8, folder):
    """transformers' model of an FP8 release, which torch decodes and restacks by itself."""
    state = {}
    for shard in fp8.glob("*.safetensors"):
        state |= load_file(shard)
    for name in [name for name in state if name.endswith(".weight_scale")]:
        codes = state[weight := name.removesuffix("_scale")]
        scales = torch.kron(state.pop(name), torch.ones(128, 128))
        state[weight] = codes.float() * scales[: codes.shape[0], : codes.shape[1]]
    for mlp in {name.partition("experts.")[0] for name in state if ".experts." in name}:
        gate, up, down = (
            torch.stack([state.pop(f"{mlp}experts.{n}.{part}_proj.weight") for n in range(8)])
            for part in ("gate", "up", "down")
        )
        state[f"{mlp}experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        state[f"{mlp}experts.down_proj"] = down
    save_file({k: v for k, v in state.items() if k not in SPARE}, folder / "model.safetensors")
    config = json.loads((fp8 / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    model, found = AutoModelForImageTextToText.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert all("vision_tower" in name for names in found.values() for name in names)
    return model


@torch.no_grad()
def logits_of(reference):
    return to_mlx(reference(to_torch(TOKENS)).logits)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    return small_final(tmp_path_factory.mktemp("fp8"), "block-fp8")


@pytest.fixture(scope="module")
def reference(fp8, tmp_path_factory):
    return transformers_model(fp8, tmp_path_factory.mktemp("decoded"))


@pytest.fixture(scope="module")
def folders(fp8, reference, tmp_path_factory):
    """The same float32 numbers, as transformers saves them and as we convert them."""
    root = tmp_path_factory.mktemp("folders")
    fresh = AutoModelForImageTextToText.from_config(reference.config)  # it spells names its own way
    fresh.load_state_dict(reference.state_dict())
    fresh.save_pretrained(root / "save_pretrained")
    reference.save_pretrained(root / "saved again")
    reference.save_pretrained(root / "module names", save_original_format=False)
    converted(fp8, root / "fp8", dtype="float32")
    return root


@pytest.mark.parametrize("on_kernels", [False, True], ids=["plain", "kernels"])
@pytest.mark.parametrize("layout", ["save_pretrained", "fp8"])
def test_parity(folders, reference, layout, on_kernels, request, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    model = load(folders / layout)
    metal = request.getfixturevalue("metal") if on_kernels else None
    error = relative_error(in_chunks(model, TOKENS, CHUNKS), logits_of(reference))
    print(f"{error:.1e}")
    assert error < TOLERANCE
    for kernel in ("attend", "index_scores", "top_k", "route", "hyper") if metal else ():
        assert kernel in " ".join(metal.launches)


def test_parity_with_several_blocks_to_a_matrix(tmp_path):
    fp8 = small_final(tmp_path / "fp8", "block-fp8", hidden_size=160, moe_intermediate_size=160)
    model = load(converted(fp8, tmp_path / "out", dtype="float32"))
    assert relative_error(model(TOKENS), logits_of(transformers_model(fp8, tmp_path))) < TOLERANCE


@pytest.mark.parametrize("spelling", ["module names", "saved again"])
def test_transformers_other_spellings_load_too(folders, spelling):
    both = (parameters(load(folders / name)) for name in (spelling, "save_pretrained"))
    assert_same_arrays(*both)


def test_fp8_loads_and_converts_as_its_numbers_rounded_once(fp8, folders, tmp_path):
    exact, loaded = parameters(load(folders / "save_pretrained")), parameters(load(fp8))
    assert loaded["model.layers.1.mlp.switch_mlp.up_proj.weight"].dtype == mx.bfloat16
    assert_same_arrays(loaded, {name: x.astype(loaded[name].dtype) for name, x in exact.items()})
    assert_same_arrays(parameters(load(converted(fp8, tmp_path))), loaded)


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_stacked_fp8_experts_load_too(suffix, tmp_path):
    single = small_final(
        tmp_path / "single", "block-fp8", moe_intermediate_size=128, hidden_size=128
    )
    config, weights = read_checkpoint(single)
    for mlp in {name.partition("experts.")[0] for name in weights if ".experts." in name}:
        for theirs, ours in (("", ""), ("_scale", suffix)):
            gate, up, down = (
                mx.stack(
                    [weights.pop(f"{mlp}experts.{n}.{p}_proj.weight{theirs}") for n in range(8)]
                )
                for p in ("gate", "up", "down")
            )
            weights[f"{mlp}experts.gate_up_proj{ours}"] = mx.concatenate([gate, up], axis=1)
            weights[f"{mlp}experts.down_proj{ours}"] = down
    stacked = save_checkpoint(tmp_path / "stacked", config, weights)
    assert_same_arrays(parameters(load(stacked)), parameters(load(single)))


def test_experts_that_disagree_on_their_kind_of_scale_are_refused(fp8, tmp_path):
    config, weights = read_checkpoint(fp8)
    weights["model.layers.1.mlp.experts.3.up_proj.weight_scale"] = mx.array([[120]], mx.uint8)
    with pytest.raises(InputError, match=r"experts\.3\.up_proj\.weight_scale' should hold floats"):
        load(save_checkpoint(tmp_path, config, weights))


def test_the_config_is_read_as_transformers_reads_it():
    theirs = AutoConfig.for_model("hy_v4_vl").text_config.to_dict()
    ours = read_config({"model_type": "hy_v4_vl"})
    assert ours == read_config({"model_type": "hy_v4_vl", "text_config": theirs})
    assert read_config(final_config(HY4) | {"tie_word_embeddings": True}).tie_word_embeddings
    assert not read_config(final_config(HY4, tie_word_embeddings=True)).tie_word_embeddings
    with pytest.raises(InputError, match="text_config"):
        read_config({"model_type": "hy_v4_vl", "text_config": [1]})


@pytest.mark.parametrize(
    ("layout", "options", "inexact"),
    [("block-fp8", {}, True), ("block-fp8", {"dtype": "float32"}, False), ("bf16", {}, False)],
)
def test_plan_and_card_name_the_licence_and_what_is_rounded(
    layout, options, inexact, tmp_path, capsys
):
    mlx_hyds.convert(small_final(tmp_path / "in", layout), tmp_path / "out", **options)
    plan, card = capsys.readouterr().out, ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.license, card.data.license_name) == ("other", "tencent-hy-license")
    for text in (plan, card.text):
        assert LICENCE in text and "vision tower and DFly2 drafter are left out" in text
        assert ("Not bit for bit: linear_gate, o_proj, routed experts." in text) == inexact
        assert bool(re.search(r"fp8/128x128\W+bfloat16\W+rounded", text)) == inexact
    config, weights = read_checkpoint(tmp_path / "out")
    assert "vision_config" not in config and not weights.keys() & SPARE.keys()
    assert "mrope_interleaved" not in config["text_config"]["rope_parameters"]


def test_the_source_s_card_is_followed(fp8, tmp_path):
    source = shutil.copytree(fp8, tmp_path / "in")
    card = "---\r\nlicense: other\r\nlicense_name: 'mine'\r\nlicense_link: LICENSE\r\n---\r\n"
    (source / "README.md").write_text(card)
    made = ModelCard.load(converted(source, tmp_path / "out") / "README.md")
    assert (made.data.license_name, made.data.license_link) == ("mine", "LICENSE")
    assert LICENCE in made.text


def test_experts_stream_once_converted(fp8, folders):
    model = load(folders / "fp8", lazy=True)
    (kind,) = kinds_of(model.source.weights)
    model.pools = stream_experts(model, model.source, 3 * kind.slot_bytes)
    assert relative_error(model(TOKENS), load(folders / "fp8")(TOKENS)) < 1e-5
    release = load(fp8, lazy=True)
    with pytest.raises(InputError, match="run `mlx_hyds convert`"):
        stream_experts(release, release.source, 3 * kind.slot_bytes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The Hy4 sample model, released as the final Hy4 is."""
    root, sample = tmp_path_factory.mktemp("trained"), SAMPLES / "hy_v4"
    preview, weights = read_checkpoint(converted(sample, root / "dense", dequantize=True))
    trunk = {name: array for name, array in weights.items() if "mtp" not in name}
    folder = write_final(root / "final", final_config(preview), trunk, "block-fp8")
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(sample / file, folder)
    return folder


def test_the_alias_converts_from_the_hub_and_stock_mlx_lm_chats(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pull, "tune_folder", lambda folder: None)
    with hub_server.serve(trained, tmp_path / "cache", monkeypatch, repo="tencent/Hy4-FP8") as hub:
        folder = first_run.prepare_model("hy4-final", yes=True)
    unwanted = sum(2 * rows * width for rows, width in SPARE.values())
    total = sum(shard.stat().st_size for shard in trained.glob("*.safetensors"))
    assert hub.shard_bytes < total - 0.9 * unwanted

    model, tokenizer = mlx_lm.load(str(folder))
    prompt = tokenizer.apply_chat_template(user("Hello!"), add_generation_prompt=True)
    assert mlx_lm.generate(model, tokenizer, prompt).endswith(GREETING)
    with pytest.raises(InputError, match="without its video"):
        tokenizer.apply_chat_template(user([{"type": "video"}]))


@pytest.fixture(scope="module")
def served(trained):
    with serving(trained) as served:
        yield served


def test_the_server_reasons_and_calls_tools(served):
    question = user("What is the weather in Paris?")
    reply = served.openai.chat.completions.create(
        model="any", messages=question, tools=[WEATHER_TOOL], temperature=0
    )
    message = reply.choices[0].message
    assert message.reasoning == "I ask the tool about Paris."
    assert message.tool_calls[0].function.arguments == '{"city": "Paris"}'


@pytest.mark.parametrize(
    ("path", "key", "picture"),
    [
        ("chat/completions", "messages", {"type": "image_url", "image_url": {"url": "data:,"}}),
        ("responses", "input", {"type": "input_image", "image_url": "data:,"}),
        ("messages", "messages", {"type": "image", "source": {"type": "base64", "data": ""}}),
    ],
)
def test_a_new_picture_is_refused_and_an_old_one_is_passed_over(served, path, key, picture):
    limits = {"max_tokens": 1, "max_output_tokens": 1}
    refused = served.post(f"/v1/{path}", {key: user([picture]), **limits})
    assert refused.status_code == 400 and "without its image" in refused.text
    later = [*user([picture]), {"role": "assistant", "content": "Hm."}, *user("Hello!")]
    assert served.post(f"/v1/{path}", {key: later, **limits}).status_code == 200


def test_a_conversation(served):
    assert Conversation(served.engine, temp=0).send("Hello!").content == GREETING


def test_it_drafts_from_the_context(trained, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "3")
    model, tokenizer = mlx_lm.load(str(trained))
    again = [*user("Hello!"), {"role": "assistant", "content": GREETING}, *user("Hello!")]
    prompt = tokenizer.apply_chat_template(again, add_generation_prompt=True)
    assert mlx_lm.generate(model, tokenizer, prompt).endswith(GREETING)
    assert model.drafter is None and model.drafting.take_stats().tokens_per_pass > 1


@pytest.fixture(scope="module")
def real_size(tmp_path_factory):
    return open_source(sparse_final(tmp_path_factory.mktemp("real")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gib", "experts", "context"),
    [(256, {"2-bit trellis", "3-bit trellis"}, 2**15), (512, {"4-bit/64", "5-bit/64"}, 2**17)],
)
def test_real_size_plans(real_size, gib, experts, context):
    plan = plan_to_fit(real_size, Mac.with_memory(gib), mx.bfloat16)
    facts, text = report.summary(plan, 0, None), report.describe(plan, 0, None)
    assert {str(f) for name, f in plan.formats.items() if "switch_mlp" in name} == experts
    assert (facts["streams"], facts["drafter"]) == (False, None)
    assert facts["context"] >= context and facts["needed_bytes"] <= 0.95 * (gib - 8) * 2**30
    assert LICENCE in text and "Not bit for bit" in text
