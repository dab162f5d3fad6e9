"""What the soak's clients send: valid requests on each protocol, invalid ones, and hang-ups."""

import asyncio
import json
import random
import time
from dataclasses import dataclass

import tiny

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
]


@dataclass(frozen=True)
class Case:
    route: str  # "completions", "chat" or "tgi"
    stream: bool
    adapter: str | None
    prompt: str
    settings: dict  # by the engine's names


@dataclass(frozen=True)
class Answer:
    case: Case
    sent: float
    begun: float  # when the reply began, by which time the request had its adapter's version
    text: str
    logprobs: list[float]


def make_case(generator, adapters):
    """Prompts start in one of a few ways and end in their own, so the cache both hits and evicts."""
    start = random.Random(generator.randrange(6)).choices(WORDS, k=20)
    prompt = " ".join(start + generator.choices(WORDS, k=generator.randint(1, 20)))
    route = generator.choice(["completions", "chat", "tgi"])
    settings = {"max_tokens": generator.randint(1, 32), "temperature": 0}
    if generator.random() < 0.5:
        settings |= {"temperature": 0.8, "seed": generator.randrange(2**31), "repetition_penalty": 1.1}
    if route == "chat" and generator.random() < 0.2:
        settings["json_schema"] = SCHEMA
    return Case(route, route != "tgi" and generator.random() < 0.5, generator.choice(adapters), prompt, settings)


def path_and_body(case):
    if case.route == "tgi":
        parameters = {"max_new_tokens" if name == "max_tokens" else name: each for name, each in case.settings.items()}
        parameters |= {"adapter_id": case.adapter, "details": True}
        return "/generate", {"inputs": case.prompt, "parameters": parameters}
    body = case.settings | {"stream": case.stream} | ({"model": case.adapter} if case.adapter else {})
    if case.route == "chat":
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": case.prompt}], "logprobs": True}
    return "/v1/completions", body | {"prompt": case.prompt, "logprobs": 0}


async def ask(client, case):
    """The answer, or None after a 429 and the wait that it asks for."""
    (path, body), sent = path_and_body(case), time.monotonic()
    async with client.stream("POST", path, json=body) as response:
        begun, content = time.monotonic(), (await response.aread()).decode()
    if response.status_code == 429:
        await asyncio.sleep(float(response.headers["Retry-After"]))
        return None
    assert response.status_code == 200, (case, content)
    if case.route == "tgi":
        reply = json.loads(content)
        return Answer(
            case, sent, begun, reply["generated_text"], [each["logprob"] for each in reply["details"]["tokens"]]
        )
    chunks = [content]
    if case.stream:
        *chunks, last = (event.removeprefix("data: ") for event in content.split("\n\n") if event.startswith("data: "))
        assert last == "[DONE]", (case, content)
    pieces = [_text_and_logprobs(json.loads(chunk)["choices"][0]) for chunk in chunks]
    return Answer(case, sent, begun, "".join(text for text, _ in pieces), [each for _, some in pieces for each in some])


def _text_and_logprobs(choice):
    scores = choice.get("logprobs") or {}
    if "text" in choice:
        return choice["text"], scores.get("token_logprobs", [])
    message = choice.get("message") or choice["delta"]
    return message.get("content") or "", [entry["logprob"] for entry in scores.get("content") or []]


async def send_invalid(client, generator):
    path, body = generator.choice(INVALID)
    response = await client.post(path, content=body, headers=JSON)
    assert response.status_code in (400, 404, 422, 429), (body[:100], response.text)
    assert response.json()["error"]


async def hang_up(port, generator, adapter):
    """In the middle of the body, while waiting, or after the first token."""
    moment = generator.choice(["sending", "waiting", "reading"])
    fields = {"prompt": tiny.TEXT, "max_tokens": 200, "ignore_eos": True, "n": generator.randint(1, 2)}
    fields |= {"stream": moment == "reading" or generator.random() < 0.5} | ({"model": adapter} if adapter else {})
    body = json.dumps(fields)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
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
