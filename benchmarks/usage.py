"""The wall time, CPU time and peak memory of a command and all its children."""

import resource
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

_SAMPLE_SECONDS = 0.2


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # the greatest sum of resident sets, mapped files included

    def __str__(self) -> str:
        return (
            f"{self.seconds:.0f} s, {self.cpu_seconds:.0f} CPU s, "
            f"{self.peak_bytes / 1e9:.2f} GB at the peak"
        )


def measure(*command: object) -> Usage:
    start, cpu, peak = time.perf_counter(), _children_cpu(), 0
    with psutil.Popen([str(word) for word in command]) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(_SAMPLE_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(time.perf_counter() - start, _children_cpu() - cpu, peak)


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
