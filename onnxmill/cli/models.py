"""`onnxmill pull` and `onnxmill models ...`: the registry in daily use."""

import re
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

from onnxmill.cli.models_text import (
    copy_text,
    list_text,
    moved_text,
    prune_text,
    show_text,
    verify_text,
)
from onnxmill.cli.output import JsonOption, StoreOption, print_result, show_progress
from onnxmill.config.names import DEFAULT_TAG, Reference, check_tag
from onnxmill.errors import BadInputError
from onnxmill.store import open_storage, transfer
from onnxmill.store import prune as pruning
from onnxmill.store.audit import audit
from onnxmill.store.copying import copy_version
from onnxmill.store.documents import now
from onnxmill.store.folder import FolderStorage
from onnxmill.store.loosened import warn_if_loosened
from onnxmill.store.overview import overview, overviews, tag_histories
from onnxmill.store.registry import Registry
from onnxmill.system.resources import format_size

app = typer.Typer(
    help="List, inspect, tag, copy, verify and prune published models.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

RefArgument = Annotated[str, typer.Argument(help="name, name:tag or name@version.")]
NameArgument = Annotated[str | None, typer.Argument(help="One model.", show_default="all")]

_AGE = re.compile(r"(?P<count>\d{1,5}(\.\d+)?) ?(?P<unit>[mhdw]|(minute|hour|day|week)s?|)")
_AGE_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks", "": "days"}


def pull(
    ref: RefArgument,
    folder: Annotated[str, typer.Argument(help="A new or empty folder, or an earlier pull.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a published model into a folder, checking every file's SHA-256."""
    target = open_storage(folder)
    if not isinstance(target, FolderStorage):
        raise BadInputError("A model is pulled into a local folder, not into a bucket.")
    registry = Registry(store)
    published = registry.storage.child("models")
    if isinstance(published, FolderStorage) and target.root.resolve().is_relative_to(
        published.root.resolve()
    ):
        raise BadInputError(f"{target.root} is part of the store. Pull into a folder outside it.")
    manifest = registry.resolve(ref)
    warn_if_loosened(manifest)
    with show_progress() as progress:
        transfer.pull(registry.folder(manifest), manifest, target.root, progress)
    result = {"name": manifest.name, "version": manifest.version, "ref": manifest.ref}
    text = f"Pulled {manifest.ref} ({format_size(manifest.size)}) into {target.root}"
    print_result({**result, "folder": target.uri(), "size": manifest.size}, text, as_json)


@app.command("list")
def list_models(
    name: NameArgument = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """List the published versions, newest first."""
    registry = Registry(store)
    found = overviews(registry, name)
    result = {"store": registry.storage.uri(), "models": [o.model_dump(mode="json") for o in found]}
    print_result(result, list_text(found, registry.storage.uri()), as_json)


@app.command()
def show(ref: RefArgument, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Show what a version was made from, its parity figures, and its model's tag history."""
    registry = Registry(store)
    manifest = registry.resolve(ref)
    summary = overview(registry, manifest, registry.tags(manifest.name))
    histories = tag_histories(registry, manifest.name)
    shown = {"version", "by", "time", "who", "copied_from"}
    result = {
        **summary.model_dump(mode="json"),
        "manifest": manifest.model_dump(mode="json"),
        "history": {
            tag: [move.model_dump(mode="json", include=shown) for move in moves]
            for tag, moves in histories.items()
        },
    }
    print_result(result, show_text(summary, manifest, histories), as_json)


@app.command()
def tag(
    ref: RefArgument,
    tag: Annotated[str | None, typer.Argument(help="The tag to point at REF.")] = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Move REF's tag back to where it was before.")
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove REF's tag.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Promote a version, roll a tag back or remove it. Every move is kept in the tag's history."""
    wanted = Reference.parse(ref)
    if (tag is not None) + rollback + remove != 1 or (tag is None and wanted.version):
        raise BadInputError(
            "Write `models tag REF TAG`, `models tag NAME:TAG --rollback` or "
            "`models tag NAME:TAG --remove`."
        )
    registry = Registry(store)
    moved = (wanted.tag or DEFAULT_TAG) if tag is None else check_tag(tag)
    tags = registry.tags_of(wanted.name)
    if tag is None:
        registry.require_tag(wanted.name, moved, even_removed=rollback)
    before = tags.version(moved)
    if remove:
        tags.move(moved, None, "hand")
        version = None
    else:
        manifest = registry.resolve(f"{wanted.name}@{tags.previous(moved)}" if rollback else ref)
        registry.set_tag(manifest, moved)
        warn_if_loosened(manifest)
        version = manifest.version
    result = {"name": wanted.name, "tag": moved, "version": version, "previous": before}
    print_result(result, moved_text(wanted.name, moved, version, before), as_json)


@app.command()
def copy(
    ref: RefArgument,
    destination: Annotated[
        str, typer.Argument(help="The store to copy it to; --store is its source.", metavar="STORE")
    ],
    tag: Annotated[
        str | None, typer.Option(help="The tag to point at it there.", show_default="REF's tag")
    ] = None,
    no_tag: Annotated[bool, typer.Option("--no-tag", help="Move no tag.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace what the destination holds of this version.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a version with its report to another store, check every SHA-256 there, and tag it."""
    if tag is not None and no_tag:
        raise BadInputError("Give --tag or --no-tag, not both.")
    if not destination:  # as from a shell variable that is not set
        raise BadInputError("STORE is empty. Give a folder or s3://bucket/prefix.")
    wanted = Reference.parse(ref)
    if tag is not None:
        check_tag(tag)
    elif not (no_tag or wanted.version):
        tag = wanted.tag or DEFAULT_TAG
    source, target = Registry(store), Registry(destination)
    original = source.resolve(ref)
    with show_progress() as progress:
        done = copy_version(source, original, target, tag, force=force, progress=progress)
    warn_if_loosened(done.manifest)
    result = {
        **overview(target, done.manifest, target.tags(wanted.name)).model_dump(mode="json"),
        "store": target.storage.uri(),
        "copied": done.copied,
        "bytes_sent": done.bytes_sent,
        "tag": tag,
        "previous": done.previous,
    }
    print_result(result, copy_text(done, original, target.storage.uri(), tag), as_json)


@app.command()
def verify(
    ref: Annotated[
        str | None,
        typer.Argument(
            help="name (all its versions), name:tag, name@version or a pulled folder.",
            show_default="the whole store",
        ),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Hash every stored file again. Exits with 1 if anything is missing or damaged."""
    with show_progress() as progress:
        faults = audit(ref, store, progress)
    intact = not any(faults.values())
    print_result({"ok": intact, "faults": faults}, verify_text(faults), as_json)
    if not intact:
        raise typer.Exit(1)


@app.command()
def prune(
    name: NameArgument = None,
    keep: Annotated[
        int, typer.Option(min=0, help="Spare the newest N versions of each model.", metavar="N")
    ] = 0,
    older_than: Annotated[
        str, typer.Option(help="Spare what is younger: 30d, 12h, 2w.", metavar="AGE")
    ] = "30d",
    release: Annotated[
        list[str] | None,
        typer.Option(help="An unfinished job that will never be resumed.", metavar="OUTPUT"),
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Delete. Without it, only say what would go.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove old versions that no tag, upload or unfinished job needs. A dry run by default."""
    released = frozenset(open_storage(output).uri() for output in release or ())
    policy = pruning.PrunePolicy(now(), keep, parse_age(older_than), released)
    outcome = pruning.prune(Registry(store), policy, name, apply=apply)
    result = {"applied": apply, "freed": outcome.freed, **asdict(outcome)}
    print_result(result, prune_text(outcome, apply), as_json)


def parse_age(text: str) -> timedelta:
    """`30d`, `12h`, `2 weeks`; a bare number counts days."""
    age = _AGE.fullmatch(text.strip().lower())
    if age is None:
        raise BadInputError(f"--older-than {text!r} is not an age. Write, say, 30d, 12h or 2w.")
    return timedelta(**{_AGE_UNITS[age["unit"][:1]]: float(age["count"])})
