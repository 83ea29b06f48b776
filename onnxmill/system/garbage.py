"""Keeps Python's collector from searching, again and again, what the imports have made."""

import atexit
import gc

_YOUNG_COLLECTIONS_PER_FULL_ONE = 200  # Python's default is 10.


def collect_seldom() -> None:
    """For our own processes. Prefect and PyTorch otherwise lose a third of their start and exit.

    Short-lived cycles are still collected as promptly as before.
    """
    first, second, _ = gc.get_threshold()
    gc.set_threshold(first, second, _YOUNG_COLLECTIONS_PER_FULL_ONE)
    atexit.register(gc.freeze)
