"""What the soak's clients send: valid requests on each protocol, invalid ones, and hang-ups."""

import asyncio
import json
import random
import re
import time
from dataclasses import dataclass

import tiny
from soak.routes import ROUTES, Case, Chat, Completions

WORDS = tiny.TEXT.split()
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 4}
JSON = {"Content-Type": "application/json"}
INVALID = [
    ("/v1/completions", b'{"prompt": "Hel'),
    ("/v1/completions", b"\xff\xfe"),
    ("/v1/completions", b'{"prompt": "\\ud83d"}'),
    ("/v1/completions", b'{"prompt": [999999]}'),
    ("/v1/completions", b'{"prompt": "Hello", "temperature": NaN}'),
    ("/v1/completions", b'{"prompt": "Hello", "max_tokens": 999999}'),
    ("/v1/completions", b'{"prompt": ["Hello", ""], "model": "plain", "n": 2}'),
    ("/v1/completions", b'{"prompt": "Hello", "model": "missing"}'),
    ("/v1/completions", b'{"prompt": ' + b"[" * 5000),
    ("/v1/chat/completions", b'{"messages": []}'),
    ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": "Hi"}], "json_schema": {"type": "text"}}'),
    ("/generate", b'{"inputs": "Hello", "parameters": {"top_p": 7}}'),
    ("/v1/responses", b'{"input": "Hello", "previous_response_id": "resp_1"}'),
    ("/v1/responses/input_tokens", b'{"input": "Hello", "model": "missing"}'),
    ("/v1/messages", b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "top_p": 7}'),
    ("/v1/messages/count_tokens", b'{"messages": []}'),
    ("/classify", b'{"input": "Hello", "model": "plain"}'),
    ("/v1/embeddings", b'{"input": ["Hello", ""], "model": "search"}'),
]


@dataclass(frozen=True)
class Answer:
    case: Case
    sent: float
    begun: float  # when the reply began, by which time the request had its adapter's version
    content: object


def make_case(generator, adapters, task_adapters):
    """Prompts start in one of a few ways and end in their own, so the cache both hits and evicts."""
    start = random.Random(generator.randrange(6)).choices(WORDS, k=20)
    prompt = " ".join(start + generator.choices(WORDS, k=generator.randint(1, 20)))
    routes = [route for route in ROUTES if route.adapter in (None, *task_adapters)]
    route = generator.choices(routes, [route.share for route in routes])[0]
    settings = {"max_tokens": generator.randint(1, 32), "temperature": 0}
    if generator.random() < 0.5:
        settings |= {"temperature": 0.8, "seed": generator.randrange(2**31), "repetition_penalty": 1.1}
    if isinstance(route, Chat) and generator.random() < 0.2:
        settings["json_schema"] = SCHEMA
    stream = route.streams and generator.random() < 0.5
    return Case(route, stream, route.adapter or generator.choice(adapters), prompt, settings)


async def ask(client, case):
    """The answer, or None after a 429 and the wait that it asks for."""
    sent = time.monotonic()
    async with client.stream("POST", case.route.path, json=case.route.body(case)) as response:
        begun, content = time.monotonic(), (await response.aread()).decode()
    if response.status_code == 429:
        await asyncio.sleep(float(response.headers["Retry-After"]))
        return None
    assert response.status_code == 200, (case, content)
    chunks = [content]
    if case.stream:
        chunks = [line.removeprefix("data: ") for line in content.split("\n") if line.startswith("data: ")]
        assert re.search(case.route.stream_end, chunks[-1]), (case, content)
    return Answer(case, sent, begun, case.route.read([json.loads(chunk) for chunk in chunks if chunk != "[DONE]"]))


async def send_invalid(client, generator):
    path, body = generator.choice(INVALID)
    response = await client.post(path, content=body, headers=JSON)
    assert response.status_code in (400, 404, 422, 429), (body[:100], response.text)
    assert response.json()["error"]


async def hang_up(port, generator, adapter):
    """In the middle of the body, while waiting, or after the first token."""
    moment = generator.choice(["sending", "waiting", "reading"])
    route = generator.choice([route for route in ROUTES if route.streams])
    settings = {"max_tokens": 200, "ignore_eos": True}
    if isinstance(route, Completions):
        settings["n"] = generator.randint(1, 2)
    stream = moment == "reading" or generator.random() < 0.5
    body = json.dumps(route.body(Case(route, stream, adapter, tiny.TEXT, settings)))
    head = f"POST {route.path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body[:20] if moment == 'sending' else body}".encode())
    await writer.drain()
    if moment != "reading":
        await asyncio.sleep(generator.random() / 20)
    elif (status := (await reader.readline()).split()[1]) != b"429":
        assert status == b"200"
        await reader.readuntil(b"data: ")
    writer.close()
    await writer.wait_closed()
