import httpx

CHAT = {
    "model": "any",
    "messages": [{"role": "user", "content": "Héllo"}],
    "max_tokens": 8,
    "seed": 0,
}
JSON = {"content-type": "application/json"}


def post(client, path="chat/completions", **options):
    """Past the official client, for what it would never send."""
    return httpx.post(f"{client.base_url}{path}", timeout=300, **options)


def open_requests(client):
    return httpx.get(str(client.base_url.join("/health")), timeout=300).json()["requests"]
