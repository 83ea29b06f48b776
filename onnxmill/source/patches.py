"""Works out what patches change in a model's files, and writes the patched copy."""

import ast
import difflib
import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxmill.config.patches import Edit, Patch, TargetGoneError
from onnxmill.errors import BadInputError
from onnxmill.source import patch_phi3small
from onnxmill.source.patch_transformers4 import older_keys_patch
from onnxmill.source.remote_code import needs_remote_code, remote_classes
from onnxmill.source.tokenizer_settings import read_json
from onnxmill.system.versioned import Versioned

DIFF = "patches.diff"
REMOTE_CODE = "remote_code.json"

_BY_MODEL_TYPE = {"phi3small": patch_phi3small.PATCHES}
_BUILT_IN = {patch.name: patch for patches in _BY_MODEL_TYPE.values() for patch in patches}
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


class RemoteCode(Versioned):
    files: dict[str, str]  # Each one's text before patching.


@dataclass(frozen=True)
class PatchRecord:
    names: tuple[str, ...]
    diff: str = field(repr=False)
    # The model's Python files before patching; empty if none of them will run.
    sources: Mapping[str, str] = field(repr=False)
    # Those and every edited file, after patching.
    texts: Mapping[str, str] = field(repr=False)

    @property
    def code(self) -> dict[str, str]:
        return {name: _sha256(text) for name, text in self.sources.items()}

    @property
    def digest(self) -> str:
        """Changes when the code or the effect of a patch does."""
        return _sha256(json.dumps([self.names, self.diff, self.code], sort_keys=True))

    @property
    def note(self) -> str:
        code = "The model has " + ("remote code" if self.sources else "no remote code to run")
        return f"{code}; " + (f"applied {', '.join(self.names)}." if self.names else "no patches.")

    def published_files(self) -> dict[str, bytes]:
        """The diff, and the code that the next run compares with."""
        files = {DIFF: self.diff} if self.diff else {}
        if self.sources:
            stored = RemoteCode(files=dict(self.sources)).model_dump()
            files[REMOTE_CODE] = json.dumps(stored, indent=1, sort_keys=True)
        return {name: text.encode() for name, text in files.items()}


def plan_patches(
    folder: Path, patches: Sequence[str | Patch] = (), trust_remote_code: bool = False
) -> PatchRecord:
    """Make the edits in memory. It needs no weights, so a run can tell early what has changed."""
    files = _files_in(folder)
    python = [name for name in files if name.endswith(".py")]
    require_trust(folder, files, trust_remote_code)
    if needs_remote_code(folder):
        model_type = str(read_json(folder / "config.json").get("model_type"))
        automatic = (*_local_class_patches(folder), *_BY_MODEL_TYPE.get(model_type, ()))
    else:
        files, python, automatic = [name for name in files if name not in python], [], ()

    chosen = _choose((older_keys_patch(folder), *automatic), patches)
    targets = {edit.file for patch in chosen for edit in patch.edits}
    before = {name: _read(folder / name) for name in files if name in {*targets, *python}}
    after = dict(before)
    for patch in chosen:
        for edit in patch.edits:
            after[edit.file] = _apply(patch.name, edit, after.get(edit.file))

    names = tuple(patch.name for patch in chosen)
    return PatchRecord(names, _diff(before, after), {name: before[name] for name in python}, after)


def write_patched(folder: Path, dest: Path, record: PatchRecord) -> Path:
    """Make `dest` a patched copy of `folder`, which is only read. Weights become symlinks."""
    outer, inner = sorted([folder.resolve(), dest.resolve()])
    if inner.is_relative_to(outer):
        raise BadInputError(f"The patched copy {dest} overlaps {folder}. Use another work folder.")
    # A note beside the copy lists its files, so that nothing else is ever taken for one.
    note = dest.with_name(f".{dest.name}.onnxmill")
    ours = note.read_text(encoding="utf-8").splitlines() if note.exists() else []
    held = (path.relative_to(dest).as_posix() for path in dest.rglob("*") if not path.is_dir())
    if dest.is_file() or set(held) - set(ours):
        raise BadInputError(f"{dest} holds files that onnxmill did not write. Name a new folder.")
    # Code that is not in the record is not needed. It stays behind, so that nothing can run it.
    names = {name for name in _files_in(folder) if not name.endswith(".py")} | record.texts.keys()
    dest.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{dest.name}-", dir=dest.parent) as scratch:
        _write_copy(folder, Path(scratch, "new"), names, record.texts)
        if dest.exists():
            dest.rename(Path(scratch, "old"))
        note.write_text("\n".join(sorted(names)), encoding="utf-8")
        Path(scratch, "new").rename(dest)
    return dest


def require_trust(folder: Path, files: Iterable[str], trust_remote_code: bool) -> None:
    if needs_remote_code(folder) and not trust_remote_code:
        python = sorted(name for name in files if name.endswith(".py"))
        raise BadInputError(
            "This model can only be checked by running the Python code that comes with it "
            f"({', '.join(python) or 'named in its config'}). Read that code, then pass "
            "--trust-remote-code or set `trust_remote_code: true` in the recipe."
        )


def check_code_unchanged(
    record: PatchRecord, published: bytes, pin: str, key: str = "revision"
) -> None:
    """Stop if the code differs from `published`, the last version's `remote_code.json`.

    Trust was given to code that somebody read, not to whatever a branch holds later.
    Setting the recipe's `key` to `pin` would accept the code.
    """
    remedy = (
        f"To accept the present code, pin it: pass --{key} {pin}, "
        f"or set that `{key}` in the recipe."
    )
    name = f"The published {REMOTE_CODE}"
    stored = RemoteCode.decode(
        published, name, damaged=BadInputError(f"{name} is damaged. {remedy}")
    )
    if changes := _diff(stored.files, record.sources):
        # The diff is a stranger's text: escape sequences must not be able to hide a line of it.
        shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in changes)
        raise BadInputError(
            "The model's Python code has changed since the last published version, "
            f"so it was not run.\n\n{shown}\n{remedy}"
        )


def _choose(automatic: Sequence[Patch], asked: Sequence[str | Patch]) -> list[Patch]:
    """The automatic patches, then the recipe's. One of the same name takes the other's place."""
    chosen = {patch.name: patch for patch in automatic}
    own: set[str] = set()
    for entry in asked:
        if isinstance(entry, Patch):
            if entry.name in own:
                raise BadInputError(f"Two patches are named {entry.name!r}. Rename one.")
            own.add(entry.name)
            chosen[entry.name] = entry
        elif entry in _BUILT_IN:
            chosen.setdefault(entry, _BUILT_IN[entry])
        else:
            raise BadInputError(
                f"There is no built-in patch named {entry!r}. Choose from "
                f"{', '.join(_BUILT_IN)}, or give your own as `name` and `edits`."
            )
    return [patch for patch in chosen.values() if patch.edits]


def _local_class_patches(folder: Path) -> list[Patch]:
    """Fine-tunes often point at the base model's repository; the offline child cannot follow."""
    edits = {}
    for file, reference in remote_classes(folder):
        repository, _, local = reference.rpartition("--")
        module = local.rpartition(".")[0].replace(".", "/") + ".py"
        if not (folder / module).is_file():
            raise BadInputError(
                f"{file} names the class {reference}, but the model has no {module}. Copy the "
                f".py files of {repository or 'its base model'} next to {file}."
            )
        if repository:
            edits[file, repository] = Edit(file=file, text=f'"{repository}--', new='"')
    return [Patch(name="local-classes", edits=tuple(edits.values()))]


def _apply(patch: str, edit: Edit, source: str | None) -> str:
    failed = f"Patch {patch!r} failed"
    if edit.creates_file and source is not None:
        raise BadInputError(
            f"{failed}: it would overwrite {edit.file}. Give the edit a target: "
            "code, definition, extend or text."
        )
    try:
        if source is None and not edit.creates_file:
            raise TargetGoneError("among the files that are used")
        patched = edit.apply(source or "")
        if edit.file.endswith(".py"):
            ast.parse(patched)
        elif edit.file.endswith(".json"):
            json.loads(patched)
    except TargetGoneError as gone:
        raise BadInputError(
            f"{failed}: {edit.file} {'is not' if source is None else 'lacks'} {gone}. Pin a "
            "revision that the patch fits, or put a patch of that name in the recipe to "
            "replace it (with `edits: []` to skip it)."
        ) from None
    except (SyntaxError, ValueError) as error:
        raise BadInputError(
            f"{failed}: {edit.file} does not parse ({error}). Correct the edit's `new`."
        ) from None
    return patched


def _read(path: Path) -> str:
    try:
        if path.suffix not in _WEIGHT_SUFFIXES:
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise BadInputError(f"{path.name} is not UTF-8 text, so it cannot be patched or reviewed.")


def _files_in(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def _write_copy(folder: Path, dest: Path, names: Iterable[str], texts: Mapping[str, str]) -> None:
    dest.mkdir()
    for name in names:
        target = dest / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if name in texts:
            target.write_text(texts[name], encoding="utf-8")
        elif name.endswith(_WEIGHT_SUFFIXES):
            target.symlink_to((folder / name).resolve())
        else:
            shutil.copyfile(folder / name, target)


def _diff(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """A unified diff that `patch -p1` and `git apply` accept."""

    def lines(text: str) -> list[str]:
        *whole, rest = text.split("\n")
        return [f"{line}\n" for line in whole] + (
            [f"{rest}\n\\ No newline at end of file\n"] if rest else []
        )

    return "".join(
        line
        for name in sorted({*before, *after})
        for line in difflib.unified_diff(
            lines(before.get(name, "")),
            lines(after.get(name, "")),
            f"a/{name}" if name in before else "/dev/null",
            f"b/{name}" if name in after else "/dev/null",
        )
    )


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
