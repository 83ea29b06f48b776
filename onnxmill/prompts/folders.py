"""The files that a folder holds, or that a pattern such as `logs/*.csv` matches."""

import re
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from onnxmill.store import Entry, Storage, open_storage
from onnxmill.store.disk import explained
from onnxmill.store.folder import FolderStorage

_WILDCARD = re.compile(r"[*?]|\[.+\]")


def visible_files(storage: Storage) -> tuple[list[Entry], list[str]]:
    """A folder's files that are not hidden, and the keys of the links that were not followed."""
    if not isinstance(storage, FolderStorage):
        return [entry for entry in storage.list() if not is_hidden(entry.key)], []
    keys, links = _keys_through_links(storage.root)
    return list(filter(None, map(storage.stat, keys))), links


def _keys_through_links(root: Path) -> tuple[list[str], list[str]]:
    """The keys of the files, and those of the links that lead nowhere, back up, or round again.

    A storage's own listing enters no linked folder, since it also tells what may be deleted.
    """
    keys: list[str] = []
    skipped: list[str] = []
    seen: set[Path] = set()
    # Real folders go first, so that a folder with two names is read under its own.
    waiting = deque([root] if root.is_dir() else [])
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real in seen or real in root.resolve().parents:
            skipped.append(folder.relative_to(root).as_posix())
            continue
        seen.add(real)
        with explained(folder):
            for path in sorted(folder.iterdir()):
                if is_hidden(key := path.relative_to(root).as_posix()):
                    continue
                if path.is_dir():
                    (waiting.append if path.is_symlink() else waiting.appendleft)(path)
                elif path.is_file():
                    keys.append(key)
                elif path.is_symlink():
                    skipped.append(key)
    return sorted(keys), sorted(skipped)


def is_hidden(key: str) -> bool:
    """Markers and scraps, such as `.DS_Store`, Spark's `_SUCCESS` and Excel's `~$book.csv`."""
    hidden = (".", "~$", "_SUCCESS", "_temporary", "_metadata", "__MACOSX")
    return key.endswith("/") or any(part.startswith(hidden) for part in key.split("/"))


def is_pattern(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def split_pattern(uri: str) -> tuple[Storage, str]:
    """The folder that a pattern starts in, and the pattern. That is empty if `uri` has none.

    A name that exists is no pattern, whatever it holds, as in `export [2].csv`.
    """
    parts = uri.rstrip("/").split("/")
    for at in range(3 if "://" in uri else 0, len(parts)):
        if is_pattern(parts[at]):
            folder = open_storage("".join(f"{part}/" for part in parts[:at]) or ".")
            if not (folder.stat(parts[at]) or any(folder.list(parts[at]))):
                return folder, "/".join(parts[at:])
    return open_storage(uri), ""


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that match, or lie in a folder that does. Only `**` crosses a slash."""
    from wcmatch import glob

    # Much quicker, where a data set's card has a pattern for each of a thousand languages.
    start = re.split(r"[*?\[\\]", pattern)[0]
    likely = [name for name in names if name.startswith(start)]
    return glob.globfilter(likely, [pattern, f"{pattern}/**"], flags=glob.GLOBSTAR | glob.FORCEUNIX)


def files_matching(storage: Storage, pattern: str) -> list[str]:
    from wcmatch import glob

    if not isinstance(storage, FolderStorage):
        return matching((entry.key for entry in visible_files(storage)[0]), pattern)
    # Not from a listing, since `~/*.csv` must not walk the whole of `~`.
    found = glob.glob(pattern, flags=glob.GLOBSTAR, root_dir=storage.root)
    keys = set()
    for path in (Path(each) for each in found if not is_hidden(each.rstrip("/"))):
        if storage.stat(key := path.as_posix()):
            keys.add(key)
        keys.update(
            (path / inner).as_posix() for inner in _keys_through_links(storage.root / path)[0]
        )
    return sorted(keys)
