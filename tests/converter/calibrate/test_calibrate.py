import errno
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

import mlx_hyds
from devtools.hub_server import REPO, serve
from devtools.releases import contents, load, read_checkpoint, save_checkpoint
from mlx_hyds.cli import main
from mlx_hyds.converter.calibrate import calibrate, one_pass, statistics
from mlx_hyds.converter.output import STATISTICS, UNFINISHED_STATISTICS
from mlx_hyds.errors import InputError
from mlx_hyds.tools.compare import compare
from tests.converter.calibrate.texts import TEXT, literate_release

SMALLER = {
    "fp4": {"num_hidden_layers": 3, "n_routed_experts": 2, "dspark_target_layer_ids": [1, 2]},
    "mxfp8": {"n_routed_experts": 2},
}


def convert(source, folder, **options):
    mlx_hyds.convert(source, folder, **{"recipe": "2bit", "quiet": True, **options})
    return contents(folder)


def weights_of(files):
    return {name: data for name, data in files.items() if name != "README.md"}


def findings(files):
    return files["README.md"].partition(b"## Calibration")[2]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return literate_release(tmp_path_factory.mktemp("source"), "bf16")


@pytest.fixture(scope="module")
def calibrated(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    (folder / "text").write_text(TEXT, encoding="utf-8")
    convert(source, folder / "model", calibration=folder / "text")
    return folder / "model"


@pytest.fixture
def layers_run(monkeypatch):
    run, layers = one_pass.OnePass._layer, []

    def counted(self, index, network):
        run(self, index, network)
        layers.append(index)

    monkeypatch.setattr(one_pass.OnePass, "_layer", counted)
    return layers


def test_three_bits_calibrate_with_no_set_up_and_four_do_not(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(calibrate, "TOKENS_PER_EXPERT", 128)
    command = ["convert", "--hf-path", str(source), "-q", "--mlx-path"]
    assert main([*command, str(tmp_path / "3"), "--q-bits", "3"]) == 0
    for shown in (capsys.readouterr().out, (tmp_path / "3" / "README.md").read_text()):
        assert "default mix of code, agent work, maths and 15 languages" in shown
        assert "Calibrated on 512 tokens" in shown
        assert " of 16 experts were chosen" in shown
        assert "held-out tokens, the loss is" in shown
        assert "WARNING: the source itself cannot predict" in shown  # its weights are random
    assert mx.isfinite(load(tmp_path / "3")(mx.array([[5, 6, 7]]))).all()

    assert main([*command, str(tmp_path / "4"), "--q-bits", "4"]) == 0
    assert "calibrated" not in capsys.readouterr().out.lower()
    assert not (tmp_path / "4" / STATISTICS).exists()


@pytest.mark.slow
def test_calibration_lowers_the_kl_where_inputs_differ_in_size(text, tmp_path, monkeypatch):
    source = literate_release(tmp_path / "source", "bf16")
    config, weights = read_checkpoint(source)
    for name in weights:  # as in trained models, a few channels carry most of the signal
        if name.endswith("post_attention_layernorm.weight"):
            weights[name] = mx.where(mx.arange(64) % 16 == 3, 3, 0.1).astype(mx.bfloat16)
    for shard in source.glob("model*"):
        shard.unlink()
    save_checkpoint(source, config, weights)
    convert(source, tmp_path / "with", calibration=text)
    monkeypatch.setattr(calibrate, "CALIBRATED_BITS", 0)
    convert(source, tmp_path / "without")

    text.write_text(TEXT[::-1].swapcase(), encoding="utf-8")
    ours, stock = (compare(source, tmp_path / n, text, quiet=True) for n in ("with", "without"))
    assert ours.all.kl.value < 0.7 * stock.all.kl.value


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "drafter"), [("fp4", "dspark"), ("mxfp8", "mtp")])
def test_from_a_hub_that_keeps_failing_it_resumes_to_the_same_bytes(
    layout, drafter, text, tmp_path, monkeypatch, layers_run
):
    monkeypatch.setattr(one_pass, "SAVE_SECONDS", 0)
    monkeypatch.setattr(one_pass, "DRAFTER_TOKENS", 16)
    monkeypatch.setattr(one_pass, "READ_AHEAD_BYTES", 0)
    options = {"recipe": None, "quantize": True, "q_bits": 3, "calibration": text}
    source = literate_release(tmp_path / "source", layout, drafter=drafter, **SMALLER[layout])
    expected = convert(source, tmp_path / "local", **options)
    layers, out = layers_run.copy(), tmp_path / "out"
    layers_run.clear()

    with serve(source, tmp_path / "cache", monkeypatch) as hub:
        hub.drop_every = 97

        def fail_once(stop):
            def hang_up():
                if stop():
                    hub.bytes_left = 0

            hub.before_range = hang_up
            with pytest.raises(InputError, match="cannot read"):
                convert(REPO, out, **options)
            hub.before_range, hub.bytes_left = lambda: None, float("inf")
            assert (out / UNFINISHED_STATISTICS).exists() and not (out / "config.json").exists()

        fail_once(lambda: len(layers_run) == 2)  # between two layers that share an indexer's choice
        hub.push()
        fail_once(lambda: layers_run == layers)
        resumed = convert(REPO, out, **options)
    assert weights_of(resumed) == weights_of(expected)
    assert findings(resumed) == findings(expected)
    assert layers_run == layers
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.slow
def test_a_full_disk_resumes_and_another_text_does_not(
    source, calibrated, text, tmp_path, monkeypatch
):
    def torn(stream, **arrays):
        stream.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", torn)
        with pytest.raises(InputError, match="same command will continue"):
            convert(source, tmp_path / "out", calibration=text)
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match="another calibration"):
        convert(source, tmp_path / "out")
    assert contents(tmp_path / "out") == before
    assert convert(source, tmp_path / "out", calibration=text) == contents(calibrated)


def test_saved_statistics_are_reused_without_a_run(source, calibrated, tmp_path, layers_run):
    again = convert(source, tmp_path / "again", calibration=calibrated)
    assert again.keys() == contents(calibrated).keys()
    assert again[STATISTICS] == (calibrated / STATISTICS).read_bytes()
    other = convert(source, tmp_path / "other", recipe="4bit", calibration=calibrated / STATISTICS)
    assert other[STATISTICS] == again[STATISTICS]
    assert not layers_run


def test_a_file_as_windows_saves_it_gives_the_same_bytes(source, calibrated, text, tmp_path):
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert convert(source, tmp_path / "out", calibration=text) == contents(calibrated)


def refused(source, folder, cause, **options):
    with pytest.raises(InputError, match=cause) as error:
        convert(source, folder, **options)
    assert "\n" not in str(error.value)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", None, "cannot read .*a.txt: No such file"),
        ("a.txt", b" \r\n", "holds no text"),
        ("a.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "not UTF-8"),
        ("a.npz", b"PK\x03\x04 cut short", "damaged"),
        ("a.npz", b"", "damaged"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(source, tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    refused(source, tmp_path / "out", cause, calibration=tmp_path / name)


def test_statistics_must_be_sound_and_this_models(source, calibrated, tmp_path, monkeypatch):
    out = tmp_path / "out"
    refused(source, out, "not that of a calibrated conversion", calibration=source)
    refused(source, out, "makes none", calibration=calibrated, recipe="lossless")
    for number, change in enumerate([{"seed": 1}, {"n_routed_experts": 4}]):
        other = literate_release(tmp_path / str(number), "bf16", **change)
        refused(other, out, "from another model", calibration=calibrated)

    saved, _ = statistics.CalibrationStatistics.load(calibrated / STATISTICS)
    saved.mean_squares["lm_head"][0, 7] = np.nan
    saved.save(tmp_path / "nan.npz")
    refused(source, out, "damaged", calibration=tmp_path / "nan.npz")
    monkeypatch.setattr(statistics, "VERSION", 2)
    refused(source, out, "has version 1", calibration=calibrated)


def test_the_tokenizer_must_be_there_and_fit(source, text, tmp_path):
    source, out = shutil.copytree(source, tmp_path / "source"), tmp_path / "out"
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["q"] = 999
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    refused(source, out, "gives token 999", calibration=text)
    (source / "tokenizer.json").write_text("{}")
    refused(source, out, "is no tokenizer")
    (source / "tokenizer.json").unlink()
    refused(source, out, r"tokenizer\.json is missing")
    assert mlx_hyds.convert(source, out, recipe="2bit", dry_run=True, quiet=True).fewest_bits == 2


def test_a_nan_is_named_by_its_tensor(source, text, tmp_path):
    config, weights = read_checkpoint(source)
    weights["model.layers.1.mlp.experts.down_proj"][5, 0, 0] = mx.nan
    broken = save_checkpoint(tmp_path / "broken", config, weights)
    shutil.copy(source / "tokenizer.json", broken)
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.experts\.down_proj' holds NaN"):
        convert(broken, tmp_path / "out", calibration=text)
