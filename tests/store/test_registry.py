"""Publishing, looking up, pulling and tagging."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxmill.artifact import WEIGHTS
from onnxmill.config.names import Reference, default_name
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.store import AccessError, DamagedObjectError
from onnxmill.store.audit import audit
from onnxmill.store.cache import open_model
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import MANIFEST, FileDigest, Validation, content_id, fingerprint
from onnxmill.store.registry import Registry, UnknownModelError
from onnxmill.store.transfer import pull
from tests.support.registry import provenance, publish, write_report


def pull_into(folder, registry, ref="tiny"):
    manifest = registry.resolve(ref)
    pull(registry.folder(manifest), manifest, folder)


def faults_in(registry):
    return [fault for found in audit(None, registry.storage.uri()).values() for fault in found]


def rewrite_manifest(registry, manifest, **changes):
    stored = manifest.model_dump(mode="json") | changes
    registry.folder(manifest).write(MANIFEST, json.dumps(stored).encode())


def test_a_published_model_is_found_by_every_reference(registry):
    manifest = publish(registry, code={"modeling.py": b"pass", "patches.diff": b"+pass"})
    for ref in ("tiny", "tiny:latest", manifest.ref, f"tiny@{manifest.version[:6]}"):
        assert registry.resolve(ref) == manifest
    assert registry.uri(manifest).endswith(f"/models/tiny/{manifest.version}")
    assert (manifest.precision, manifest.graphs) == ("int8", ("engine.onnx",))
    assert registry.read_report(manifest, "README.md") == b"passed"
    assert registry.published_code(manifest) == {"modeling.py": b"pass", "patches.diff": b"+pass"}
    assert registry.find("tiny", "build") == registry.latest_published("tiny") == manifest
    assert registry.find("tiny", "another build") is None
    assert registry.missing(manifest) == registry.pins.of("tiny") == []


def test_the_version_depends_on_the_artifact_alone(folder_registry):
    first = publish(folder_registry)
    same = publish(folder_registry, report="other", build="other", code={"a.py": b""})
    assert same.version == first.version
    assert same.report_folder != first.report_folder
    assert publish(folder_registry, b"Weights").version != first.version


def test_a_fingerprint_ignores_the_order_of_keys_and_nothing_else():
    assert fingerprint(a={"x": 1, "y": 2}, b=3) == fingerprint(b=3, a={"y": 2, "x": 1})
    assert fingerprint(a=[1, 2]) != fingerprint(a=[2, 1])


def test_missing_and_short_objects_are_noticed_and_publishing_repairs_them(registry):
    manifest = publish(registry)
    registry.folder(manifest).delete("engine.onnx")
    registry.folder(manifest).write(WEIGHTS, b"short")
    assert registry.missing(manifest) == ["engine.onnx", WEIGHTS]
    with pytest.raises(DamagedObjectError, match="incomplete"):
        registry.set_tag(manifest, "prod")
    assert "prod" not in registry.tags("tiny")
    publish(registry)
    assert faults_in(registry) == []


def test_validating_again_changes_only_the_report(folder_registry, tmp_path):
    manifest = publish(folder_registry)
    stamp = folder_registry.folder(manifest).stat(WEIGHTS).stamp
    looser = Validation(gate_fingerprint="looser", loosened=("max_kl",))
    report = write_report(tmp_path / "report", "again")
    folder_registry.revalidate(manifest, provenance(), looser, report=report)
    renewed = folder_registry.resolve("tiny")
    assert renewed.validation == looser
    assert folder_registry.read_report(renewed, "README.md") == b"again"
    assert folder_registry.folder(manifest).stat(WEIGHTS).stamp == stamp


def test_a_refusal_leaves_a_report_and_no_model(registry, tmp_path):
    uri = registry.keep_refusal("tiny", write_report(tmp_path / "report", "refused"))
    assert Registry(uri).storage.read("README.md") == b"refused"
    assert registry.names() == []


def test_unknown_references_say_what_there_is(folder_registry):
    publish(folder_registry, tag="int4")
    with pytest.raises(UnknownModelError, match="Its tags: int4"):
        folder_registry.resolve("tiny")
    with pytest.raises(UnknownModelError, match="Did you mean tiny"):
        folder_registry.resolve("tinny")


@pytest.mark.parametrize(
    "ref", ["", "..", "../x", "a/b", "Tiny", "a:", "a:../b", "a@", "a@../../b", "a:b@cdef", "a\n"]
)
def test_malformed_references_are_refused(ref):
    with pytest.raises(BadInputError):
        Reference.parse(ref)


@pytest.mark.parametrize(
    ("source", "name"),
    [("Org/SmolLM2-1.7B", "smollm2-1.7b"), ("s3://b/My Bot (v2)/", "my-bot-v2"), ("/語", "model")],
)
def test_default_names(source, name):
    assert default_name(source) == name


def test_an_unchanged_export_never_undoes_a_rollback(registry):
    first, second = publish(registry, b"one"), publish(registry, b"two")
    registry.set_tag(first, "latest")
    assert not registry.advance_tag(second, "latest")
    assert registry.resolve("tiny") == first
    third = publish(registry, b"three")
    assert registry.advance_tag(third, "latest")
    history = [(move.version, move.by) for move in registry.tags_of("tiny").history("latest")]
    assert history == [
        (first.version, "export"),
        (second.version, "export"),
        (first.version, "hand"),
        (third.version, "export"),
    ]


def test_a_recipe_that_goes_back_takes_its_tag_along(folder_registry):
    first, _ = publish(folder_registry, b"one"), publish(folder_registry, b"two")
    assert folder_registry.advance_tag(first, "latest")
    assert folder_registry.resolve("tiny") == first


def test_racing_publishers_never_mix(registry):
    def race(number):
        return publish(registry, b"same" if number < 3 else b"other", report=f"report {number}")

    with ThreadPoolExecutor(4) as pool:
        manifests = list(pool.map(race, range(4)))
    assert registry.resolve("tiny") in manifests
    assert faults_in(registry) == []
    moved_to = {move.version for move in registry.tags_of("tiny").history("latest")}
    assert moved_to == {manifest.version for manifest in manifests}


def test_a_publisher_cut_off_at_any_request_leaves_no_tag_on_an_incomplete_version(
    s3_uri, faulty_s3
):
    for writes in itertools.count():
        registry = Registry(f"{s3_uri}/{writes}")
        faulty_s3.inject("expired", times=None, method="PUT", after=writes)
        try:
            publish(registry)
            break
        except AccessError:
            faulty_s3.clear()
        assert faults_in(registry) == []
        manifest = publish(registry)
        assert registry.resolve("tiny") == manifest
        assert len(registry.tags_of("tiny").history("latest")) == 1
    assert writes >= 9


def test_a_pull_is_a_whole_model_of_real_files(registry, tmp_path):
    manifest = publish(registry, code={"a.py": b"a"})
    pull_into(tmp_path / "pulled", registry)
    files = [path for path in (tmp_path / "pulled").rglob("*") if path.is_file()]
    assert len(files) == len(manifest.objects) + 1
    assert all(not path.is_symlink() and path.stat().st_nlink == 1 for path in files)
    with open_model(tmp_path / "pulled") as model:
        assert (
            model.name,
            model.version,
        ) == ("tiny", manifest.version)


@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_version_is_not_pulled(registry, tmp_path, damage):
    folder = registry.folder(publish(registry))
    folder.write(WEIGHTS, b"weighTs") if damage == "flip" else folder.delete(WEIGHTS)
    with pytest.raises(DamagedObjectError, match=r"weights\.data .* --force"):
        pull_into(tmp_path / "pulled", registry)
    assert not (tmp_path / "pulled").exists()
    publish(registry)
    pull_into(tmp_path / "pulled", registry)
    assert (tmp_path / "pulled" / WEIGHTS).read_bytes() == b"weights"


def test_a_pull_replaces_an_earlier_one_and_nothing_else(folder_registry, tmp_path):
    old = publish(folder_registry, code={"a.py": b"a"})
    pull_into(tmp_path / "pulled", folder_registry)
    (tmp_path / "pulled" / "notes.txt").write_text("mine")
    new = publish(folder_registry, b"newer", report="newer")
    pull_into(tmp_path / "pulled", folder_registry)
    found = {entry.key for entry in FolderStorage(tmp_path / "pulled").list()}
    assert found == {*new.objects, MANIFEST, "notes.txt"} != {*old.objects, MANIFEST, "notes.txt"}

    (tmp_path / "app").mkdir()
    (tmp_path / "app" / MANIFEST).write_text('{"name": "a web app"}')
    with pytest.raises(BadInputError, match="new or empty folder"):
        pull_into(tmp_path / "app", folder_registry)
    assert (tmp_path / "app" / MANIFEST).read_text() == '{"name": "a web app"}'


@pytest.mark.parametrize("part", ["files", "report", "code"])
@pytest.mark.parametrize("name", ["../outside", "{tmp}/outside", "a/../../outside"])
def test_no_name_in_a_manifest_leaves_the_folder(folder_registry, tmp_path, part, name):
    manifest = publish(folder_registry)
    files = {name.format(tmp=tmp_path): FileDigest.of_bytes(b"x")}
    changes = {part: {key: file.model_dump() for key, file in files.items()}}
    version = content_id(files) if part == "files" else manifest.version
    rewrite_manifest(folder_registry, manifest.model_copy(update={"version": version}), **changes)
    with pytest.raises(DamagedObjectError, match=r"manifest\.json is damaged"):
        pull_into(tmp_path / "pulled", folder_registry, f"tiny@{version}")
    assert not (tmp_path / "outside").exists()


def test_a_manifest_must_describe_its_own_folder(folder_registry):
    manifest = publish(folder_registry)
    for changes in ({"name": "other"}, {"version": "0" * 16}, {"files": {}}):
        rewrite_manifest(folder_registry, manifest, **changes)
        with pytest.raises(DamagedObjectError):
            folder_registry.resolve("tiny")
        assert folder_registry.find("tiny", "build") is None


def test_a_newer_format_asks_for_an_upgrade(folder_registry):
    rewrite_manifest(folder_registry, publish(folder_registry), format_version=2)
    with pytest.raises(OnnxmillError, match="Upgrade onnxmill"):
        folder_registry.resolve("tiny")
