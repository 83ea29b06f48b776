"""What the engines' scripts share. A job is a JSON file, and the result is a line of JSON."""

import json
import resource
import sys
import time


def read_job():
    """`model`, `prompts` (token ids), `lengths`, `threads`, and the engine's own `settings`."""
    with open(sys.argv[1]) as file:  # noqa: PTH123
        return json.load(file)


def report(answer_all, job):
    """Times `answer_all(prompts, lengths)`, which returns how many tokens each answer has."""
    answer_all([[5] * 8] * 2, [2, 2])  # The first call compiles kernels and maps the weights.
    start, cpu = time.perf_counter(), time.process_time()
    written = answer_all(job["prompts"], job["lengths"])
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu
    if list(written) != job["lengths"]:
        sys.exit("The answers do not have the forced lengths.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "tokens": sum(written),
        "peak_bytes": peak * (1 if sys.platform == "darwin" else 1024),
    }
    print(f"\nRESULT {json.dumps(result)}")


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
