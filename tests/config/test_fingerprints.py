"""Stored work stays valid from release to release, and no setting is left out of its identity."""

from datetime import UTC, datetime
from typing import Annotated

import pytest

from onnxmill.batch.job import JobIdentity, PinnedModel
from onnxmill.batch.plan import plan_job
from onnxmill.config.calibration import CalibrationSettings
from onnxmill.config.declarations import Mark, marked
from onnxmill.config.gate import GateSettings
from onnxmill.config.job import JobParameters, JobRunOptions, JobSettings
from onnxmill.config.recipe import Recipe, resolve_recipe
from onnxmill.config.runtime import RuntimeSettings
from onnxmill.engine.request import Request
from onnxmill.errors import BadInputError
from onnxmill.exporting import plan
from onnxmill.source.patches import PatchRecord
from onnxmill.store import manifest
from onnxmill.store.registry import Registry
from tests.support.jobs import write_rows

# Release 0.2.0 gave these: how the build's and the gate's fingerprints begin.
RELEASED_FINGERPRINTS = [
    ({}, "d1847c5ec27b", "81c3a36496be"),
    ({"precision": "fp32"}, "39893a9452b0", "113b46abf928"),
    ({"precision": "int4"}, "009260d226b7", "e048e9418e61"),
    ({"max_size": "270MB"}, "27de1bdfa00b", "e048e9418e61"),
    (
        {"precision": "int4", "method": "rtn", "calibration": {"tokens": 512, "seed": 3}},
        "7d88c0dce4ca",
        "e048e9418e61",
    ),
    (
        {"kv_cache": "float32", "tag": "prod", "description": "Ours."},
        "e582d59edfdf",
        "81c3a36496be",
    ),
    ({"kv_cache": "int8"}, "7484d53a2f09", "81c3a36496be"),
    ({"provider": "cuda"}, "c8e74e28b971", "08f4373f9ffc"),
    (
        {"exporter": "optimum", "optimum": {"quantizer": "avx2", "exclude_nodes": ["*head*"]}},
        "c74213785718",
        "81c3a36496be",
    ),
    ({"gate": {"max_kl": 0.01, "prompt_count": 4}}, "d1847c5ec27b", "1da525c9df07"),
]
ROUNDED_ANEW = {"d1847c5ec27b", "e582d59edfdf", "7484d53a2f09", "009260d226b7", "27de1bdfa00b"}
RELEASED_JOB_KEYS = [
    ({}, "17ea4b8925bce93e"),
    ({"max_tokens": 5, "temperature": 1, "n": 1, "seed": 7}, "df355aa1a67f7b28"),
    (
        {"stop": ["END"], "logit_bias": '{"42": -100}', "echo": True, "raw": True},
        "6281a106ceb02ad4",
    ),
    (
        {"template": "Say {text}", "response_format": "json_object", "logprobs": 2},
        "6c451acf3a19ed88",
    ),
]


class LaterCalibration(CalibrationSettings):
    balance: bool = False


class LaterGate(GateSettings):
    min_score: float | None = None


class LaterRecipe(Recipe):
    draft: str | None = None
    owner: Annotated[str | None, Mark.SAME_RESULT] = None
    calibration: LaterCalibration = LaterCalibration()
    gate: Annotated[LaterGate, Mark.SAME_RESULT] = LaterGate()


@pytest.fixture
def planned(tmp_path, monkeypatch):
    def plan_for(recipe, libraries="1.0"):
        monkeypatch.setattr(
            plan, "library_versions", lambda *names: dict.fromkeys(names, libraries)
        )
        prompts, unpatched = plan.read_prompts(recipe), PatchRecord((), "", {}, {})
        return plan.plan_export(
            recipe, prompts, "org/bot", "c0ffee", unpatched, Registry(tmp_path), False
        )

    return plan_for


def fingerprints(made):
    return made.provenance.build_fingerprint[:12], made.gate_fingerprint[:12]


def job_key(settings):
    model = PinnedModel(requested="bot", name="bot", version="v", ref="bot@v")
    return JobIdentity(
        format_version=1,
        input="in",
        input_sha256="0" * 64,
        model=model,
        settings=settings,
        limit=None,
        format="jsonl",
        created=datetime.now(UTC),
    ).key


@pytest.mark.parametrize(("keys", "build", "gate"), RELEASED_FINGERPRINTS)
def test_a_recipe_keeps_its_released_fingerprints_unless_its_rounding_is_newer(
    planned, monkeypatch, keys, build, gate
):
    recipe = resolve_recipe("org/bot", **keys)
    now = planned(recipe)
    monkeypatch.setattr(plan, "_ROUNDING_METHODS", {})
    released = planned(recipe)
    assert fingerprints(released) == (build, gate)

    is_newer = build in ROUNDED_ANEW
    assert (fingerprints(now)[0] != build, fingerprints(now)[1]) == (is_newer, gate)
    assert now.provenance.is_rebuild_of(released.provenance) is is_newer


@pytest.mark.parametrize("kv_cache", ["auto", "float32"])
def test_int8_is_rounded_anew_whatever_the_recipes_method_for_int4(planned, tmp_path, kv_cache):
    file = tmp_path / "bot.yaml"
    file.write_text(f"{{source: org/bot, precision: int4, method: rtn, kv_cache: {kv_cache}}}")
    recipe = resolve_recipe(str(file), precision="int8")
    assert planned(recipe).provenance.libraries["rounding method"] == "2"
    assert plan.read_prompts(recipe).calibration


@pytest.mark.parametrize(("settings", "key"), RELEASED_JOB_KEYS)
def test_a_job_keeps_its_released_key(settings, key):
    assert job_key(JobSettings(**settings)) == key


@pytest.mark.parametrize(
    ("keys", "builds", "validates"),
    [
        ({}, False, False),
        ({"owner": "us"}, False, False),
        ({"draft": "org/small"}, True, False),
        ({"calibration": {"balance": True}}, True, False),
        ({"gate": {"min_score": 0.8}}, False, True),
    ],
)
def test_a_new_recipe_key_counts_once_it_is_set(planned, monkeypatch, keys, builds, validates):
    older = planned(resolve_recipe("org/bot"))
    monkeypatch.setattr(manifest, "Recipe", LaterRecipe)
    recipe = LaterRecipe(source="org/bot", name="bot", **keys)

    (build, gate), (old_build, old_gate) = fingerprints(planned(recipe)), fingerprints(older)
    assert (build != old_build, gate != old_gate) == (builds, validates)
    assert planned(recipe, "2.0").provenance.is_rebuild_of(older.provenance) is not builds


def test_a_new_sampling_option_counts_for_the_gate_once_it_is_set():
    class LaterRequest(Request):
        min_tokens: int = 0

    assert repr(LaterRequest()) == f"Later{Request()!r}"
    assert "min_tokens=3" in repr(LaterRequest(min_tokens=3))


def test_a_new_job_setting_counts_once_it_is_set():
    class LaterSettings(JobSettings):
        split: str | None = None

    assert job_key(LaterSettings()) == job_key(JobSettings()) != job_key(LaterSettings(split="a"))


def test_how_a_job_is_run_is_in_its_identity_or_marked_as_not_changing_it():
    left_out = (
        JobRunOptions.model_fields.keys()
        - JobIdentity.model_fields.keys()
        - JobSettings.model_fields.keys()
    )
    in_runtime = RuntimeSettings.model_fields.keys() - marked(RuntimeSettings, Mark.SAME_RESULT)
    assert left_out - in_runtime == set(marked(JobParameters, Mark.SAME_RESULT))


def test_a_new_runtime_option_belongs_to_a_job_unless_it_is_marked(tmp_path, tiny_int8):
    class Runtime(RuntimeSettings):
        rounding: str = "even"
        spin: Annotated[bool, Mark.SAME_RESULT] = False

    def key_with(output, **options):
        class Parameters(JobParameters):
            @property
            def runtime(self):
                return Runtime(**options)

        places = {"input": write_rows(tmp_path / "a.txt", ["a"]), "output": str(tmp_path / output)}
        return plan_job(Parameters(**places, model=str(tiny_int8))).key

    assert key_with("a") == key_with("a", spin=True) != key_with("b", rounding="up")
    with pytest.raises(BadInputError, match=r"--rounding \(was 'up'\)"):
        key_with("b")
