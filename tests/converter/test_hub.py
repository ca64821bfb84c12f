import itertools
import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import mlx.core as mx
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import parse_ratelimit_headers

import mlx_hyds
from devtools.hub_server import COMMIT, REPO, serve
from devtools.releases import contents, small_release
from devtools.stand_ins import write_chat_files
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.checkpoint.header import INDEX
from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.checkpoint.reader import Checkpoint
from mlx_hyds.checkpoint.retries import Retries
from mlx_hyds.converter import slices
from mlx_hyds.errors import InputError

REAL_SLEEP = Retries.sleep


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    small_release(folder, "mxfp8", num_hidden_layers=2, n_routed_experts=4)
    write_chat_files(folder, "hy_v4")
    return folder


@pytest.fixture(scope="module")
def expected(repository, tmp_path_factory):
    return convert(repository, tmp_path_factory.mktemp("expected"))


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    with serve(repository, tmp_path / "cache", monkeypatch) as state:
        yield state


@pytest.fixture
def shard(repository):
    return min(repository.glob("*.safetensors")).name


def convert(source, folder, **options):
    """All of the output but the card, which names the source."""
    mlx_hyds.convert(source, folder, quiet=True, **options)
    return {name: data for name, data in contents(folder).items() if name != "README.md"}


def size_of_shards(folder):
    return sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))


def test_streaming_reads_each_byte_once_and_stores_only_the_output(hub, expected, tmp_path):
    assert convert(REPO, tmp_path / "out", revision="v2") == expected
    shards = len(list(hub.folder.glob("*.safetensors")))
    assert hub.shard_bytes <= size_of_shards(hub.folder) + 64 * shards
    assert list(hub.shard_resolves().values()) == [1] * shards
    assert not (tmp_path / "cache").exists()
    card = huggingface_hub.ModelCard.load(tmp_path / "out/README.md")
    assert card.data.base_model == REPO
    assert COMMIT in card.text


def test_several_ranges_are_in_flight(hub, tmp_path):
    plan = mlx_hyds.convert(REPO, tmp_path / "out", dry_run=True, quiet=True)
    experts = plan.source.weights["model.layers.1.mlp.switch_mlp.up_proj.weight"]
    checkpoint = Checkpoint(HubFiles(REPO))
    hub.before_range = threading.Barrier(8, timeout=60).wait  # codes and scales of four experts
    local = Checkpoint(LocalFiles(hub.folder)).read(experts)
    assert mx.array_equal(checkpoint.read(experts).values(), local.values())


def test_the_mock_signs_expires_and_limits_as_the_hub_does(hub, shard):
    url, get = huggingface_hub.hf_hub_url(REPO, shard), huggingface_hub.get_session().get
    first, second = {"Range": "bytes=0-7"}, {"Range": "bytes=8-15"}
    narrow = get(url, headers=first).url
    assert get(narrow, headers=first).status_code == 206
    assert get(narrow, headers=second).text == "Auth failed: invalid range"
    wide = get(url, follow_redirects=False).headers["Location"]
    assert [get(wide, headers=span).status_code for span in (first, second)] == [206, 206]
    assert huggingface_hub.get_hf_file_metadata(url).location == url
    hub.quota = 3
    assert 0 < parse_ratelimit_headers(get(url).headers).reset_in_seconds <= 300
    hub.sleep(3601)
    assert get(wide, headers=first).status_code == 403


def test_dropped_connections_and_server_errors_are_survived(hub, expected, tmp_path):
    hub.drop_every = 5
    hub.statuses = iter([503, None, None, 502, *[None] * 10, 504, None, 500])
    hub.cdn_statuses = iter([*[None] * 50, 503, 429, None, 408])
    assert convert(REPO, tmp_path / "out") == expected
    assert hub.dropped > 20
    assert hub.shard_bytes < 1.01 * size_of_shards(hub.folder)  # each went on where it broke


def test_an_expired_address_is_resolved_once_for_all_the_reads_that_wait(hub, shard):
    files, data = HubFiles(REPO), (hub.folder / shard).read_bytes()
    with ThreadPoolExecutor(16) as pool:
        for hour in (1, 2, 3):
            spans = pool.map(lambda start: files.read(shard, start, 8), range(0, 256, 8))
            assert b"".join(spans) == data[:256]
            assert hub.shard_resolves() == {shard: hour}
            hub.sleep(3601)


def test_a_cdn_that_refuses_every_address_is_named_without_spending_the_quota(hub, shard):
    hub.cdn_statuses = itertools.repeat(403)
    with pytest.raises(InputError, match=r"safetensors: 403 Forbidden from 127.0.0.1$"):
        HubFiles(REPO).read(shard, 0, 8)
    assert hub.shard_resolves() == {shard: 3}


def test_a_spent_quota_is_waited_out_without_asking_again(hub, shard, capsys):
    hub.quota, files = 1, HubFiles(REPO)
    assert files.read_json("config.json")
    assert files.read(shard, 0, 8) == (hub.folder / shard).read_bytes()[:8]
    assert hub.rate_limited == 1
    assert 300 <= hub.now() < 330
    assert "429 Too Many Requests" in capsys.readouterr().err


def test_twenty_minutes_without_a_network_are_survived_with_one_notice(hub, shard, capsys):
    files = HubFiles(REPO)
    hub.down_until = 1200
    assert files.read(shard, 0, 8) == (hub.folder / shard).read_bytes()[:8]
    assert 1200 <= hub.now() < 1260
    assert capsys.readouterr().err.count("Waiting for the hub") == 1


def test_a_download_into_the_cache_survives_an_outage_too(hub, shard, monkeypatch):
    files = HubFiles(REPO)
    monkeypatch.setattr(time, "sleep", hub.sleep)  # the library's own few retries
    hub.down_until = 600
    files.download(shard)
    assert files.cached(shard).read_bytes() == (hub.folder / shard).read_bytes()


def test_no_network_from_the_start_is_reported_at_once(hub):
    hub.down_until = math.inf
    with pytest.raises(InputError, match="the hub does not answer"):
        HubFiles(REPO)
    assert hub.skipped == 0


@pytest.mark.parametrize("wait", ["quota", "outage", "silence"])
def test_ctrl_c_ends_any_wait(hub, monkeypatch, wait):
    files, over, once = HubFiles(REPO), threading.Event(), threading.Lock()
    index = files.read_json(INDEX)
    monkeypatch.setattr(files, "read_json", lambda _: index)

    def interrupt():
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def sleep(retries, _):
        interrupt()
        REAL_SLEEP(retries, 60)

    monkeypatch.setattr(Retries, "sleep", sleep)
    hub.quota = 0 if wait == "quota" else hub.quota
    hub.down_until = math.inf if wait == "outage" else 0
    hub.before_range = lambda: (interrupt(), over.wait(60))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Checkpoint(files)  # which joins its threads on the way out
        assert hub.now() < 60
    finally:
        over.set()
        signal.signal(signal.SIGINT, handler)


def test_after_a_lost_connection_only_the_rest_is_read(hub, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "READ_AHEAD_BYTES", 0)
    hub.bytes_left = 0.7 * size_of_shards(hub.folder)
    with pytest.raises(InputError, match=r"safetensors: the hub does not answer .* will continue"):
        convert(REPO, tmp_path / "out")
    assert not (tmp_path / "out/config.json").exists()

    hub.bytes_left, hub.shard_bytes = float("inf"), 0
    assert convert(REPO, tmp_path / "out") == expected
    assert hub.shard_bytes < 0.5 * size_of_shards(hub.folder)


def test_a_dry_run_reads_only_headers_and_writes_nothing(hub, tmp_path, capsys):
    mlx_hyds.convert(REPO, tmp_path / "out", dry_run=True, keep_source=True)
    tensors = Checkpoint(LocalFiles(hub.folder)).tensors.values()
    for file, _, stop in hub.ranges:
        assert stop <= min(tensor.offset for tensor in tensors if tensor.file == file)
    assert list(tmp_path.iterdir()) == []
    assert "Download" in capsys.readouterr().out


def test_cached_files_are_used_and_left_alone(hub, shard, expected, tmp_path):
    huggingface_hub.hf_hub_download(REPO, shard)
    cache = contents(tmp_path / "cache")
    assert convert(REPO, tmp_path / "out") == expected
    assert shard not in {file for file, *_ in hub.ranges}
    assert contents(tmp_path / "cache") == cache


def test_keep_source_lets_the_next_run_work_offline(hub, expected, tmp_path, monkeypatch):
    assert convert(REPO, tmp_path / "first", keep_source=True) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    convert(REPO, tmp_path / "second")
    assert contents(tmp_path / "second") == contents(tmp_path / "first")
    with pytest.raises(InputError, match=r"cannot read maker/other: .*offline"):
        convert("maker/other", tmp_path / "third")


def test_a_gated_repository_needs_the_token_which_the_cdn_never_sees(hub, tmp_path, monkeypatch):
    hub.token = "made-up"
    with pytest.raises(InputError, match=f"cannot read {REPO}/config.json: it is gated"):
        convert(REPO, tmp_path / "out")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    convert(REPO, tmp_path / "out", dry_run=True)
    assert set(hub.cdn_tokens) == {None}


@pytest.mark.parametrize(
    ("repo", "revision", "cause"),
    [
        ("maker/absent", None, "no such folder, nor a hub repository"),
        ("./some/absent/folder", None, "no such folder, nor a hub repository"),
        (REPO, "v9", "no such revision"),
    ],
)
def test_what_is_not_there(hub, tmp_path, repo, revision, cause):
    with pytest.raises(InputError, match=cause) as error:
        convert(repo, tmp_path / "out", revision=revision)
    assert "\n" not in str(error.value)


def test_a_server_that_ignores_ranges_is_not_believed(hub, tmp_path):
    hub.ignore_ranges = True
    with pytest.raises(InputError, match="did not send bytes 0-63"):
        convert(REPO, tmp_path / "out")


def test_ranges_of_a_real_repository(tmp_path, monkeypatch):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    try:
        files = HubFiles(repo)
    except InputError as error:
        pytest.skip(str(error))
    tensor = Checkpoint(files).tensors[name := "encoder.layer.3.output.dense.weight"]
    streamed = files.read(tensor.file, tensor.offset, tensor.nbytes)
    assert list(tmp_path.iterdir()) == []

    files.download(tensor.file)
    assert streamed == raw_bytes(mx.load(str(files.cached(tensor.file)))[name]).tobytes()
