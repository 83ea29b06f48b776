"""A llama-server that is running already, at the URL `model`. Its CPU and memory are not seen."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

from benchmarks.engines.timing import read_job, report

job = read_job()


def answer(prompt, length):
    body = {"prompt": prompt, "n_predict": length, "temperature": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    with urlopen(
        Request(f"{job['model']}/completion", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)["tokens_predicted"]


def answer_all(prompts, lengths):
    with ThreadPoolExecutor(job["settings"]["clients"]) as clients:
        return list(clients.map(answer, prompts, lengths))


report(answer_all, job)
