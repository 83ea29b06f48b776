"""The physical cores that this process may run on, and their NUMA nodes."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

from onnxmill.system.resources import allowed_processors, usable_cores


class Core(NamedTuple):
    node: str
    processors: frozenset[int]  # Its allowed hardware threads, which share its vector units.


def allowed_cores(root: Path = Path("/")) -> list[Core]:
    """Node by node. Empty where the system does not tell, as on macOS."""
    processors: dict[tuple[str, str], set[int]] = defaultdict(set)
    for number in allowed_processors():
        folder = root / f"sys/devices/system/cpu/cpu{number}"
        try:
            siblings = (folder / "topology/thread_siblings_list").read_text()
        except OSError:
            return []
        node = next((link.name for link in folder.glob("node[0-9]*")), "node0")
        processors[node, siblings].add(number)
    cores = (Core(node, frozenset(numbers)) for (node, _), numbers in processors.items())
    return sorted(cores, key=lambda core: core.node)


def physical_cores(root: Path = Path("/")) -> int:
    """How many can be busy at once, within a container's quota."""
    usable = usable_cores(root)
    return min(usable, len(allowed_cores(root)) or psutil.cpu_count(logical=False) or usable)


def own_processors(index: int, workers: int, root: Path = Path("/")) -> frozenset[int] | None:
    """One of `workers` even runs of neighbouring cores, or None if they cannot be divided.

    Under a quota they are not ours to divide, since other containers use the same ones.
    """
    cores = allowed_cores(root)
    if not workers <= len(cores) == physical_cores(root):
        return None
    own = cores[index * len(cores) // workers : (index + 1) * len(cores) // workers]
    return frozenset(number for core in own for number in core.processors)
