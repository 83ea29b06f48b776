"""What `models list` and `models show` tell of a version."""

from collections.abc import Mapping
from datetime import datetime

from onnxmill.store.manifest import Manifest
from onnxmill.store.registry import Registry
from onnxmill.store.tags import Move
from onnxmill.system.versioned import Frozen


class Overview(Frozen):
    name: str
    version: str
    ref: str
    tags: list[str]
    published: datetime
    precision: str
    provider: str
    size: int
    loosened: tuple[str, ...]
    run_on_target: bool
    uri: str
    report_uri: str


def overview(registry: Registry, manifest: Manifest, tags: Mapping[str, str]) -> Overview:
    return Overview(
        name=manifest.name,
        version=manifest.version,
        ref=manifest.ref,
        tags=[tag for tag, version in tags.items() if version == manifest.version],
        published=manifest.published,
        precision=manifest.precision,
        provider=manifest.provider,
        size=manifest.size,
        loosened=manifest.validation.loosened,
        run_on_target=manifest.validation.run_on_target,
        uri=registry.uri(manifest),
        report_uri=registry.report_uri(manifest),
    )


def overviews(registry: Registry, name: str | None) -> list[Overview]:
    found = []
    for model in registry.names(name):
        tags = registry.tags(model)
        found += [overview(registry, manifest, tags) for manifest in registry.manifests(model)]
    return found


def tag_histories(registry: Registry, name: str) -> dict[str, list[Move]]:
    tags = registry.tags_of(name)
    return {tag: tags.history(tag) for tag in tags.names()}
