"""What the engines' scripts share. A job is a JSON file, and the result is a line of JSON."""

import json
import re
import resource
import sys
import time
from pathlib import Path

READY, RESULT = "READY", "RESULT "


def read_job():
    """`model`, `variant`, `prompts` (token ids), `lengths`, `threads`, the engine's own `settings`,
    and perhaps `alone`. Loading is timed from here, so call it after the imports.
    """
    return {"alone": False, **json.loads(Path(sys.argv[1]).read_text()), "began": _clocks()[0]}


def report(answer_all, job):
    """Times `answer_all(prompts, lengths)`, which returns how many tokens each answer has."""
    # The first call compiles kernels and maps the weights, so it counts as loading.
    rows = 1 if job["alone"] else 2
    _timed(answer_all, [[5] * 8] * rows, [2] * rows)
    load_seconds = _clocks()[0] - job["began"]
    print(f"\n{READY}", flush=True)
    sys.stdin.read()  # It closes when every process has loaded.
    measure = _one_at_a_time if job["alone"] else _timed
    result = measure(answer_all, job["prompts"], job["lengths"])
    result |= {"load_seconds": load_seconds, "peak_bytes": _peak_bytes()}
    print(f"\n{RESULT}{json.dumps(result)}", flush=True)


def _timed(answer_all, prompts, lengths):
    start = _clocks()
    written = answer_all(prompts, lengths)
    seconds, cpu_seconds = (now - then for now, then in zip(_clocks(), start, strict=True))
    if list(written) != lengths:
        sys.exit("The answers do not have the forced lengths.")
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "tokens": sum(written)}


def _one_at_a_time(answer_all, prompts, lengths):
    """Decoding is a whole answer less its first token, with the prompt as cached for both."""
    total = {"seconds": 0, "cpu_seconds": 0, "tokens": 0, "prefill_seconds": 0}
    for prompt, length in zip(prompts, lengths, strict=True):
        cold, first, whole = (_timed(answer_all, [prompt], [n]) for n in (1, 1, length))
        total["prefill_seconds"] += cold["seconds"]
        for key in whole:
            total[key] += whole[key] - first[key]
    return total


def _clocks():
    return time.perf_counter(), time.process_time()


def _peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, that figure starts at the parent's peak.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_fixed_batches(answer_batch, size):
    """For engines whose batch runs until its longest answer ends, so like lengths go together."""

    def answer_all(prompts, lengths):
        order = sorted(range(len(prompts)), key=lambda row: (lengths[row], len(prompts[row])))
        written = [0] * len(prompts)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            count = answer_batch([prompts[row] for row in rows], lengths[rows[-1]])
            for row in rows:
                written[row] = min(count, lengths[row])
        return written

    return answer_all
