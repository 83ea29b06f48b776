"""Fetching a model's source from the Hub, a folder and a bucket."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download, utils

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError, UnsupportedModelError
from onnxmill.source.download import resolve_source
from onnxmill.source.hub_leftovers import remove_leftovers
from onnxmill.source.stored import SourceChangedError
from onnxmill.store import open_storage
from onnxmill.store.manifest import FileDigest
from tests.support.prefect_server import wait_until

pytestmark = pytest.mark.compat

REPO = "team/model"


def index_of(*shards):
    return json.dumps({"weight_map": {f"t{n}": s for n, s in enumerate(shards)}}).encode()


def named(*names):
    return {name: name.encode() for name in names}


METADATA = named(
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "cl100k_base.tiktoken",
    "chat_template.jinja",
    "modeling_x.py",
)
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
SHARDED = {"model.safetensors.index.json": index_of(*SHARDS), **named(*SHARDS)}
CLUTTER = named(
    "README.md",
    "optimizer.pt",
    "training_args.bin",
    "trainer_state.json",
    "consolidated.safetensors",
    "._modeling_x.py",
    "checkpoint-500/config.json",
    "checkpoint-500/model.safetensors",
    "original/tokenizer.model",
)
MODEL = METADATA | named("model.safetensors")


def put(uri, files):
    for name, data in files.items():
        open_storage(uri).write(name, data)
    return str(uri)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fetched(source, folder):
    source.fetch_metadata(folder)
    source.fetch_weights(folder)
    return contents(folder)


@pytest.fixture(params=["hub", "folder", "s3"])
def offer(request, tmp_path):
    """Puts files in one kind of source, and returns what a user would call it."""
    if request.param == "hub":
        hub = request.getfixturevalue("mock_hub")
        return lambda files: hub.push(REPO, files) and REPO
    uri = request.getfixturevalue("s3_uri") if request.param == "s3" else tmp_path / "source"
    return lambda files: put(uri, files)


@pytest.mark.parametrize(
    ("weights", "unwanted"),
    [
        (named("model.safetensors"), named("pytorch_model.bin")),
        (SHARDED, named("pytorch_model.bin", "model-00001-of-00003.safetensors")),
        (named("pytorch_model.bin"), {}),
        ({"pytorch_model.bin.index.json": index_of("a.bin"), **named("a.bin")}, {}),
    ],
)
def test_only_the_needed_files_come_and_the_config_comes_first(offer, tmp_path, weights, unwanted):
    source = resolve_source(offer(METADATA | CLUTTER | weights | unwanted))
    source.fetch_metadata(tmp_path / "dest")
    assert contents(tmp_path / "dest") == METADATA
    assert not any(path.is_symlink() for path in (tmp_path / "dest").iterdir())
    source.fetch_weights(tmp_path / "dest")
    assert contents(tmp_path / "dest") == METADATA | weights


@pytest.mark.parametrize(
    ("files", "error", "words"),
    [
        (named("adapter_config.json"), BadInputError, "none of adapter_model.safetensors"),
        (named("model.Q4_0.gguf"), UnsupportedModelError, "original model"),
        (named("model.safetensors"), BadInputError, "no config.json"),
        (METADATA, BadInputError, "no weights"),
        (METADATA | named(*SHARDS), BadInputError, "not their index"),
        (METADATA | {n: SHARDED[n] for n in list(SHARDED)[:2]}, BadInputError, "lacks model-00002"),
        (METADATA | {"model.safetensors.index.json": b"[]"}, BadInputError, "damaged"),
        (METADATA | {"model.safetensors.index.json": index_of(7)}, BadInputError, "lacks 7"),
        (METADATA | {"model.safetensors.index.json": index_of("../x")}, BadInputError, "lacks"),
    ],
)
def test_an_unusable_source_is_refused_with_the_remedy(offer, tmp_path, files, error, words):
    with pytest.raises(error, match=words):
        fetched(resolve_source(offer(files)), tmp_path / "dest")


def test_the_revision_follows_the_needed_files(any_uri):
    first = resolve_source(put(any_uri, MODEL)).revision
    assert resolve_source(put(any_uri, MODEL | CLUTTER), first[:8]).revision == first
    assert (
        resolve_source(put(any_uri, {"model.safetensors": b"model.safetensorS"})).revision != first
    )
    with pytest.raises(BadInputError, match="is at revision"):
        resolve_source(any_uri, first)


def test_an_unchanged_prefix_is_recognised_from_its_listing(s3_uri, faulty_s3):
    put(s3_uri, MODEL)
    faulty_s3.requests.clear()
    resolve_source(s3_uri)
    assert ["list-type" in path for _, path in faulty_s3.requests] == [True]


def test_a_folder_is_hashed_again_only_when_it_was_written(tmp_path, monkeypatch):
    folder = put(tmp_path / "source", MODEL)
    revision = resolve_source(folder).revision
    assert resolve_source(str(shutil.copytree(folder, tmp_path / "copy"))).revision == revision
    with monkeypatch.context() as patch:
        patch.setattr(FileDigest, "of", None)
        assert resolve_source(folder).revision == revision

    weights = tmp_path / "source" / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[::-1])
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resolve_source(folder).revision != revision


@pytest.mark.parametrize("change", ["overwrite", "delete", "add"])
def test_files_that_change_during_the_download_are_noticed(any_uri, tmp_path, change):
    source = resolve_source(put(any_uri, METADATA | SHARDED))
    source.fetch_metadata(tmp_path / "dest")
    if change == "delete":
        open_storage(any_uri).delete(SHARDS[1])
    else:
        put(any_uri, {SHARDS[0] if change == "overwrite" else "tokenizer.json": b"new"})
    with pytest.raises(SourceChangedError, match="nothing was published"):
        source.fetch_weights(tmp_path / "dest")


def test_a_training_run_points_to_its_last_checkpoint(any_uri):
    put(any_uri, named("checkpoint-500/config.json", "checkpoint-1000/config.json"))
    with pytest.raises(BadInputError, match="checkpoint-1000 has one"):
        resolve_source(any_uri)


def test_a_hub_revision_is_pinned_to_its_commit(mock_hub, tmp_path):
    first = mock_hub.push(REPO, MODEL)
    source = resolve_source(REPO)
    second = mock_hub.push(REPO, MODEL | {"model.safetensors": b"newer"})
    branch = mock_hub.push(REPO, MODEL, branch="v1")
    assert mock_hub.downloads == []
    assert (source.revision, fetched(source, tmp_path / "dest")) == (first, MODEL)
    resolved = [resolve_source(REPO, revision).revision for revision in (None, "v1", first)]
    assert resolved == [second, branch, first]


def test_hub_problems_name_their_remedy(mock_hub, tmp_path):
    mock_hub.push(REPO, MODEL)
    with pytest.raises(BadInputError, match=r"Check the spelling.*HF_TOKEN"):
        resolve_source("team/absent")
    with pytest.raises(BadInputError, match="no revision 'v9'"):
        resolve_source(REPO, "v9")
    with pytest.raises(BadInputError, match="not a recipe, a folder"):
        resolve_source("not a model")
    with pytest.raises(BadInputError, match="no folder"):
        resolve_source("./absent")
    mock_hub.gated.add(REPO)
    with pytest.raises(BadInputError, match=r"is gated\. Ask for access"):
        resolve_source(REPO).fetch_metadata(tmp_path / "dest")
    mock_hub.status = 503
    with pytest.raises(PassingFaultError, match="HTTP 503"):
        resolve_source("team/other")
    mock_hub.stop()
    with pytest.raises(PassingFaultError, match="Check the network"):
        resolve_source("team/other")


@pytest.mark.parametrize("cached_by", ["onnxmill", "another program"])
@pytest.mark.parametrize("offline", [True, False])
def test_a_cached_model_works_without_the_hub(mock_hub, tmp_path, monkeypatch, cached_by, offline):
    commit = mock_hub.push(REPO, MODEL)
    if cached_by == "onnxmill":
        fetched(resolve_source(REPO), tmp_path / "first")
    else:
        for name in MODEL:
            hf_hub_download(REPO, name)
    mock_hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    source = resolve_source(REPO)
    assert (source.revision, fetched(source, tmp_path / "dest")) == (commit, MODEL)


def test_an_uncached_model_fails_offline_without_retries(mock_hub, monkeypatch, request):
    # Before 1.0, the Hub's client reads the setting as it opens a session, which it then keeps.
    if reset_sessions := getattr(utils, "reset_sessions", None):
        reset_sessions()
        request.addfinalizer(reset_sessions)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OnnxmillError, match="HF_HUB_OFFLINE is set") as raised:
        resolve_source(REPO)
    assert not isinstance(raised.value, PassingFaultError)


def test_a_flipped_byte_from_the_hub_is_fetched_again(mock_hub, tmp_path):
    mock_hub.push(REPO, MODEL)
    source = resolve_source(REPO)
    mock_hub.flips = 2
    with pytest.raises(PassingFaultError, match="wrong SHA-256"):
        source.fetch_weights(tmp_path / "dest")
    source.fetch_weights(tmp_path / "dest")
    assert contents(tmp_path / "dest") == named("model.safetensors")


@pytest.mark.filterwarnings("ignore:Not enough free disk")
def test_hub_weights_that_cannot_fit_are_not_fetched(mock_hub, tmp_path, monkeypatch):
    mock_hub.push(REPO, METADATA | SHARDED)
    source = resolve_source(REPO)
    usage = SimpleNamespace(free=len(SHARDS[0]))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OnnxmillError, match=r"The weights need .*HF_HUB_CACHE"):
        source.fetch_weights(tmp_path / "dest")
    assert not set(SHARDS) & set(mock_hub.downloads)

    # What is in the cache needs no room.
    hf_hub_download(REPO, SHARDS[0])
    source.fetch_weights(tmp_path / "dest")
    assert contents(tmp_path / "dest") == SHARDED


def test_a_killed_download_leaves_nothing_after_the_next(mock_hub, tmp_path, private_cache):
    if int(huggingface_hub.__version__.partition(".")[0]) < 1:
        pytest.skip("this client goes on with the same file")
    mock_hub.push(REPO, MODEL)
    mock_hub.push("team/other", MODEL)
    cache = Path(mock_hub.environment["HF_HUB_CACHE"])
    script = (
        "import pathlib\nfrom onnxmill.source.download import resolve_source\n"
        f"resolve_source({REPO!r}).fetch_weights(pathlib.Path({str(tmp_path / 'dest')!r}))"
    )
    mock_hub.flowing.clear()
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | mock_hub.environment
    ) as run:
        try:
            notes = private_cache / "sources"
            wait_until(lambda: any(note.read_bytes() for note in notes.glob("*.lock")), "a start")
            [ours] = cache.rglob("*.incomplete")
            theirs = ours.with_name(f"{ours.name.partition('.')[0]}.0123abcd.incomplete")
            theirs.write_bytes(b"another program's")
            remove_leftovers()
            assert ours.exists()
        finally:
            run.kill()
    mock_hub.flowing.set()
    resolve_source("team/other").fetch_weights(tmp_path / "other")
    assert list(cache.rglob("*.incomplete")) == [theirs]
    assert list(notes.glob("*.lock")) == []


@pytest.mark.hub
def test_a_real_model_resolves_to_a_commit(tmp_path):
    source = resolve_source("HuggingFaceTB/SmolLM2-135M-Instruct")
    source.fetch_metadata(tmp_path / "dest")
    assert len(source.revision) == 40
    assert json.loads((tmp_path / "dest" / "config.json").read_text())["model_type"] == "llama"
