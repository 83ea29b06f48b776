"""An adapter as a recipe's source: its base, its files, its fingerprint and what is refused."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save
from typer.testing import CliRunner

from onnxmill.cli.main import app
from onnxmill.config.recipe import resolve_recipe
from onnxmill.errors import BadInputError
from onnxmill.exporting import stages
from onnxmill.exporting.builds import held_build
from onnxmill.exporting.preflight import check_export
from onnxmill.gate import validation as gate
from onnxmill.progress import silent
from onnxmill.source import remote_code
from onnxmill.source.tokenizer_settings import read_settings
from onnxmill.store import open_storage
from onnxmill.store.registry import Registry
from tests.support.models import VOCAB_SIZE

BASE, ADAPTER, WEIGHTS = "team/base", "team/lora", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
HIDDEN = 96
REMOTE = {"model_type": "bespoke", "auto_map": {"AutoConfig": "code.Config"}}


def files_of(folder, **config):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | config).encode()}


def adapter_files(shapes=(), value=0.03, **settings):
    """`shapes` adds tensors or, with None, removes them."""
    config = {"peft_type": "LORA", "base_model_name_or_path": BASE, "r": 2, "lora_alpha": 4}
    factors = {f"{QUERY}.lora_A.weight": (2, HIDDEN), f"{QUERY}.lora_B.weight": (HIDDEN, 2)}
    shapes = factors | dict(shapes)
    tensors = {key: np.full(shape, value, np.float32) for key, shape in shapes.items() if shape}
    return {"adapter_config.json": json.dumps(config | settings).encode(), WEIGHTS: save(tensors)}


@pytest.fixture
def hub(mock_hub, tiny_source):
    mock_hub.push(BASE, files_of(tiny_source))
    return mock_hub


@pytest.fixture
def inspect(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("store"))

    def inspect(source=ADAPTER, **keys):
        recipe = resolve_recipe(source, name="bot", precision="fp32", **keys)
        run = stages.ExportRun(recipe, store, tmp_path_factory.mktemp("scratch"))
        return run, stages.inspect(run, force=False)

    return inspect


def publish(run, found):
    model = stages.patch(run, stages.download(found, silent), found.patches)
    exported = stages.export(run.recipe, model, run.scratch, silent)
    with held_build(run.scratch, found.plan.provenance.build_fingerprint) as build:
        artifact = stages.quantize(run.recipe, found, exported, build, False, silent)
        report = stages.validate(run, found, artifact, model, silent)
        assert report.passed, report.summary()
        return stages.publish(run, found, artifact, report, silent)


def test_a_schedule_publishes_when_the_adapter_or_its_base_changes(
    hub, s3_uri, tiny_source, inspect, monkeypatch
):
    monkeypatch.setattr(gate, "run_isolated", lambda job, *args, **kwargs: job(*args, **kwargs))
    bucket = open_storage(s3_uri)
    for name, data in adapter_files().items():
        bucket.write(name, data)
    run, found = inspect(s3_uri, gate={"prompt_count": 2, "max_length": 64})
    manifest = publish(run, found)
    shown = CliRunner().invoke(app, ["models", "show", manifest.ref, "--store", run.store]).stdout
    assert f"{found.source.origin} at {found.source.revision}" in shown
    assert f"{BASE} at {hub.branches[BASE]['main']}" in shown

    def plan(**keys):
        return inspect(s3_uri, gate=run.recipe.gate, **keys)[1].plan

    assert plan().work == "nothing"
    first, second = hub.branches[BASE]["main"], hub.push(BASE, files_of(tiny_source))
    assert f"the base's revision is now {second[:12]}, not {first[:12]}" in plan().reason
    assert (
        not plan()
        .provenance.model_copy(update={"libraries": {}})
        .is_rebuild_of(manifest.provenance)
    )
    assert plan(base=f"{BASE}@{first}").work == "nothing"
    bucket.write(WEIGHTS, adapter_files(value=0.02)[WEIGHTS])
    assert plan(base=f"{BASE}@{first}").work == "build"


def test_the_adapters_revision_of_its_base_holds_unless_the_user_names_one(
    hub, tiny_source, inspect
):
    tagged = hub.push(BASE, files_of(tiny_source), branch="v1")
    hub.push(ADAPTER, adapter_files(revision="v1"))
    assert inspect()[1].plan.provenance.base.revision == tagged
    assert inspect(base=BASE)[1].plan.provenance.base.revision == hub.branches[BASE]["main"]


def test_a_recipes_base_lies_beside_it(tiny_source, tmp_path, inspect):
    shutil.copytree(tiny_source, tmp_path / "models/base@home")
    for name, data in adapter_files(base_model_name_or_path="/scratch/base").items():
        open_storage(tmp_path / "lora").write(name, data)
    (tmp_path / "bot.yaml").write_text("source: lora\nbase: models/base@home")
    base = inspect(str(tmp_path / "bot.yaml"))[1].plan.provenance.base
    assert base.source == str(tmp_path / "models/base@home")
    (tmp_path / "bot.yaml").write_text(f"source: lora\nbase: models/base@home@{base.revision}")
    assert inspect(str(tmp_path / "bot.yaml"))[1].plan.provenance.base == base


@pytest.mark.parametrize(
    ("own", "template"),
    [
        ({}, "base"),
        ({"tokenizer_config.json": b'{"eos_token": "<|endoftext|>"}'}, "base"),
        ({"tokenizer_config.json": b'{"chat_template": "inline"}'}, "inline"),
        ({"chat_template.jinja": b"file"}, "file"),
    ],
)
def test_the_adapters_tokenizer_and_template_win(hub, tiny_source, inspect, own, template):
    hub.push(BASE, files_of(tiny_source) | {"chat_template.jinja": b"base", "vocab.json": b"{}"})
    own = own | {"tokenizer.json": (tiny_source / "tokenizer.json").read_bytes() + b"\n"}
    hub.push(ADAPTER, adapter_files() | own | {"config.json": b"{}", "code.py": b""})
    folder = inspect()[1].folder
    assert read_settings(folder)["chat_template"] == template
    assert {name: (folder / name).read_bytes() for name in own} == own
    assert not [name for name in ("vocab.json", "code.py") if (folder / name).exists()]


TOKEN_ROWS = {"base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta": (1, 96)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"peft_type": None}, "no peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type to 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa.*alters the base"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"target_parameters": ["self_attn.sinks"]}, "sinks' in target_parameters"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"use_next_years_lora": True}, "sets use_next_years_lora"),
        ({"trust_remote_code": True}, "sets trust_remote_code"),
        ({"lora_alpha": None}, "bad lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "bad rank_pattern.*regular expression"),
        ({"r": 8}, "has rank 2.*give 8"),
        ({"use_dora": True}, "calls for.*lora_magnitude_vector"),
        ({"shapes": {f"{QUERY}.lora_B.weight": None}}, "calls for lora_A, lora_B"),
        ({"shapes": {f"{QUERY}.lora_A.weight": (0,)}}, "empty, as when ZeRO-3"),
        ({"shapes": {f"{QUERY}.lora_A.weight": (2, 1, 4)}}, "not convolutions"),
        ({"shapes": {f"{QUERY}.lora_E": (2,)}}, "lora_E is not covered"),
        ({"shapes": {f"{QUERY}.lora_{side}.weight": None for side in "AB"}}, "no tensors"),
        ({"shapes": TOKEN_ROWS}, "trainable_token_indices lists 0"),
        ({"shapes": TOKEN_ROWS, "trainable_token_indices": [VOCAB_SIZE]}, "save_embedding_layers"),
        ({"base_model_name_or_path": None}, "does not name its base.*--base"),
        ({"base_model_name_or_path": "team/absent"}, "no such model.*--base"),
        ({"base_model_name_or_path": ADAPTER}, "an adapter too"),
    ],
)
def test_what_is_not_covered_is_named_before_the_base_is_fetched(hub, inspect, changes, words):
    hub.push(ADAPTER, adapter_files(**changes))
    with pytest.raises(BadInputError, match=words):
        inspect()
    assert "model.safetensors" not in hub.downloads


def test_an_adapter_leads_nowhere_but_to_the_hub(hub, tiny_source, s3_uri, inspect, monkeypatch):
    for name, data in files_of(tiny_source).items():
        open_storage(s3_uri).write(name, data)
    monkeypatch.chdir(tiny_source.parent.parent)
    relative = f"{tiny_source.parent.name}/{tiny_source.name}"
    for place in (str(tiny_source), f"./{relative}", relative, s3_uri):
        hub.push(ADAPTER, adapter_files(base_model_name_or_path=place))
        with pytest.raises(BadInputError, match="set `base`"):
            inspect()
        assert inspect(base=place)[1].plan.work == "build"


@pytest.mark.parametrize(
    ("config", "keys", "words"),
    [
        (REMOTE, {"trust_remote_code": True}, "an adapter may not choose"),
        (REMOTE, {"base": BASE}, "Read that code"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes.*--base"),
        ({}, {"exporter": "optimum"}, "only the native exporter"),
    ],
)
def test_a_base_is_judged_before_a_server_starts(hub, tiny_source, inspect, config, keys, words):
    hub.push(BASE, files_of(tiny_source, **config) | {"code.py": b""})
    hub.push(ADAPTER, adapter_files())
    with pytest.raises(BadInputError, match=words):
        check_export(resolve_recipe(ADAPTER, **keys), None)
    with pytest.raises(BadInputError, match=words):
        inspect(**keys)


def test_only_the_bases_own_pin_accepts_its_changed_code(hub, tiny_source, inspect, monkeypatch):
    commit = hub.push(
        BASE, files_of(tiny_source, auto_map=REMOTE["auto_map"]) | {"code.py": b"new"}
    )
    pinned = hub.push(ADAPTER, adapter_files())
    monkeypatch.setattr(remote_code, "_is_built_in", lambda model_type: False)
    keys = {"trust_remote_code": True, "revision": pinned}
    _, found = inspect(base=BASE, **keys)
    earlier = SimpleNamespace(ref="bot@1", provenance=found.plan.provenance)
    monkeypatch.setattr(Registry, "latest_published", lambda *_: earlier)
    monkeypatch.setattr(Registry, "published_code", lambda *_: {})
    with pytest.raises(BadInputError, match=f"(?s)has changed.*--base {BASE}@{commit}"):
        inspect(base=BASE, **keys)
    assert inspect(base=f"{BASE}@{commit}", **keys)[1].plan.work == "build"


def test_a_whole_model_takes_no_base(tiny_source):
    with pytest.raises(BadInputError, match="holds a whole model"):
        check_export(resolve_recipe(str(tiny_source), base=BASE), None)
