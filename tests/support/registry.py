"""Publishing small made-up artifacts, for tests of the registry that run no model."""

import tempfile
from pathlib import Path

from onnxmill.artifact import ENGINE_GRAPH, WEIGHTS, ModelSpec
from onnxmill.store.manifest import Provenance, Validation

SPEC = ModelSpec(
    model_type="llama",
    precision="int8",
    graphs=(ENGINE_GRAPH,),
    vocab_size=8,
    context_length=8,
    layers=1,
    heads=1,
    kv_heads=1,
    head_size=8,
)
VALIDATION = Validation(gate_fingerprint="gate", figures={"mean_kl": 0.004})


def write_artifact(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    SPEC.write(folder)
    (folder / WEIGHTS).write_bytes(weights)
    (folder / ENGINE_GRAPH).write_bytes(b"graph")
    return folder


def write_report(folder, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text(text)
    (folder / "parity.json").write_text(f'"{text}"')
    return folder


def provenance(build="build"):
    return Provenance(
        source="org/model", revision="abc", recipe={}, libraries={}, build_fingerprint=build
    )


def publish(
    registry,
    weights=b"weights",
    name="tiny",
    tag="latest",
    report="passed",
    build="build",
    validation=VALIDATION,
    **options,
):
    """What an export does once the gate has passed."""
    with tempfile.TemporaryDirectory() as scratch:
        manifest = registry.publish(
            name,
            write_artifact(Path(scratch, "artifact"), weights),
            provenance(build),
            validation,
            report=write_report(Path(scratch, "report"), report),
            **options,
        )
    if tag:
        registry.advance_tag(manifest, tag)
    return manifest
