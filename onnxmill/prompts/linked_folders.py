"""The files of a local input folder, through its symbolic links.

A storage's own listing enters no linked folder, since it also tells what may be deleted.
"""

from collections import deque
from collections.abc import Callable
from pathlib import Path

from onnxmill.store.disk import explained


def keys_through_links(root: Path, is_hidden: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """The keys of the files, and those of the links that lead nowhere, back up, or round again."""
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
