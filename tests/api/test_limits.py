"""The queue, the body, the key, and clients that leave."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import openai
import pytest

from onnxmill.api import intake
from onnxmill.source.chat_template import ChatTemplate
from tests.api.helpers import CHAT, JSON, open_requests, post
from tests.support.prefect_server import wait_until


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def connect(client):
    return closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=300))


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [({"stream": True}, 10), ({"stream": True}, 0), ({"n": 3}, 10), ({"num_beams": 3}, 10)],
    ids=["streaming", "before its first token", "whole", "beams"],
)
def test_hanging_up_frees_the_slots_and_the_place(serve, steps, fields, allowed):
    client = serve(max_requests=1)
    body = CHAT | {"max_tokens": 3000, "ignore_eos": True} | fields
    steps.allow(allowed)
    with connect(client) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), JSON)
        wait_until(lambda: steps.generation and steps.made == allowed, "the engine to begin")
    wait_until(lambda: open_requests(client) == 0, "the server to notice")
    steps.allow()
    wait_until(lambda: not steps.generation.busy, "the engine to rest")
    assert steps.made <= allowed + 1  # the step that we held
    assert client.chat.completions.create(**CHAT).usage.completion_tokens


def test_a_full_queue_says_to_come_back(serve, steps):
    client = serve(max_requests=2)
    steps.allow(0)
    with ThreadPoolExecutor(2) as pool:
        admitted = [pool.submit(client.chat.completions.create, **CHAT) for _ in range(2)]
        wait_until(lambda: open_requests(client) == 2, "both requests")
        with pytest.raises(openai.RateLimitError) as caught:
            client.chat.completions.create(**CHAT)
        steps.allow()
    assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("queue_full", "1")
    assert admitted[0].result().choices == admitted[1].result().choices


def test_a_request_that_is_slow_to_encode_keeps_nobody_waiting(serve, monkeypatch):
    client, render = serve(), ChatTemplate.render
    entered, may_go_on = threading.Event(), threading.Event()

    def held(self, chat, *rest):
        if chat.messages[0]["content"].startswith("slow"):
            entered.set()
            may_go_on.wait()
        return render(self, chat, *rest)

    monkeypatch.setattr(ChatTemplate, "render", held)
    huge = CHAT | {"messages": [{"role": "user", "content": "slow " * 380_000}]}
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(post, client, json=huge)
        try:
            assert entered.wait(300)
            assert client.chat.completions.create(**CHAT, timeout=120).usage.completion_tokens
        finally:
            may_go_on.set()
    assert code_of(refused.result()) == (400, "context_length_exceeded")


def test_a_small_request_passes_one_with_many_choices(serve, steps):
    client = serve()
    alone = client.chat.completions.create(**CHAT)
    many = CHAT | {"n": 128, "max_tokens": 2000, "ignore_eos": True}
    steps.allow(steps.made + 100)
    with connect(client) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(many), JSON)
        wait_until(lambda: steps.made >= 100, "the large request to run")
        with ThreadPoolExecutor(1) as pool:
            small = pool.submit(client.chat.completions.create, **CHAT)
            wait_until(lambda: open_requests(client) == 2, "the small request")
            steps.allow(1500)
            try:
                wait_until(lambda: small.done() or steps.made == 1500, "its answer")
                assert small.done()
            finally:
                connection.close()
                steps.allow()
    assert small.result().choices == alone.choices


def test_the_body_is_bounded_with_or_without_a_stated_length(serve):
    client = serve(max_body_size="1kB")
    fits = json.dumps(CHAT).encode().ljust(1000)
    assert post(client, content=fits, headers=JSON).status_code == 200
    for content in (fits + b" ", iter([fits, b" "])):
        assert code_of(post(client, content=content, headers=JSON)) == (413, "body_too_large")


def test_a_body_that_never_arrives_loses_its_place(serve, monkeypatch):
    monkeypatch.setattr(intake, "_UPLOAD_SECONDS", 0.05)
    client = serve()
    with connect(client) as connection:
        connection.request("POST", "/v1/completions", headers=JSON | {"content-length": "9"})
        assert connection.getresponse().status == 408
    assert open_requests(client) == 0


def test_malformed_requests_get_openai_errors(serve):
    client = serve()
    for content in (b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000):
        assert code_of(post(client, content=content, headers=JSON)) == (400, "invalid_request")
    for fields in ({"stream": "yes"}, {"stream_options": 1}, {"stop": "\ud800"}):
        content = json.dumps(CHAT | fields)
        assert code_of(post(client, content=content, headers=JSON)) == (400, "invalid_value")
    assert code_of(post(client, "completions", json=CHAT)) == (400, "invalid_url")
    assert code_of(post(client, content=json.dumps(CHAT))) == (415, "unsupported_media_type")
    assert code_of(post(client, "embeddings", json=CHAT)) == (404, "unknown_url")
    assert code_of(httpx.get(f"{client.base_url}completions")) == (405, "unknown_url")
    assert open_requests(client) == 0


def test_a_key_guards_every_route_but_health(serve):
    client = serve(api_key="right")
    wrong = client.with_options(api_key="wrong")
    calls = (
        lambda one: one.chat.completions.create(**CHAT),
        lambda one: one.completions.create(model="any", prompt="a"),
        lambda one: one.models.list(),
        lambda one: one.models.retrieve(client.models.list().data[0].id),
    )
    for call in calls:
        call(client)
        with pytest.raises(openai.AuthenticationError):
            call(wrong)
    assert code_of(post(client, json=CHAT)) == (401, "invalid_api_key")
    assert open_requests(client) == 0


def test_without_a_key_only_loopback_names_are_served(serve):
    client = serve()
    for host in ("localhost:80", "[::1]:80", "127.0.0.1"):
        assert post(client, json=CHAT, headers={"host": host}).status_code == 200
    assert code_of(post(client, json=CHAT, headers={"host": "a.example"})) == (403, "invalid_host")
