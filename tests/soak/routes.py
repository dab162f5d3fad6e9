"""For each route that the soak uses: its body, what to read from its reply, and the same from an engine alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    route: "Route"
    stream: bool
    adapter: str | None
    prompt: str
    settings: dict  # by the engine's names

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]

    def fields(self, limit_name="max_tokens"):
        named = {limit_name if name == "max_tokens" else name: each for name, each in self.settings.items()}
        return named | {"stream": self.stream, "model": self.adapter}


class Route:
    """Each has a `path`, and the methods `body`, `read` (of the reply's chunks) and `alone`."""

    share = 3  # of the requests
    adapter = None  # if only one will do
    stream_end = None  # a pattern for the last event

    @property
    def streams(self):
        return self.stream_end is not None

    def __repr__(self):
        return self.path


class Completions(Route):
    path, stream_end = "/v1/completions", r"^\[DONE\]$"

    def body(self, case):
        return case.fields() | {"prompt": case.prompt, "logprobs": 0}

    def read(self, chunks):
        choices = [chunk["choices"][0] for chunk in chunks]
        logprobs = [each for choice in choices for each in (choice.get("logprobs") or {}).get("token_logprobs", [])]
        return "".join(choice["text"] for choice in choices), logprobs

    def alone(self, engine, case, adapter):
        done = engine.generate(case.prompt, adapter=adapter, logprobs=True, **case.settings)
        return done.text, done.logprobs


class Tgi(Route):
    path = "/generate"
    alone = Completions.alone

    def body(self, case):
        parameters = {"max_new_tokens" if name == "max_tokens" else name: each for name, each in case.settings.items()}
        return {"inputs": case.prompt, "parameters": parameters | {"adapter_id": case.adapter, "details": True}}

    def read(self, chunks):
        return chunks[0]["generated_text"], [each["logprob"] for each in chunks[0]["details"]["tokens"]]


class Chat(Route):
    path, stream_end = "/v1/chat/completions", Completions.stream_end

    def body(self, case):
        return case.fields() | {"messages": case.messages, "logprobs": True}

    def read(self, chunks):
        choices = [chunk["choices"][0] for chunk in chunks]
        text = "".join((choice.get("message") or choice["delta"]).get("content") or "" for choice in choices)
        entries = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or []]
        return text, [entry["logprob"] for entry in entries]

    def alone(self, engine, case, adapter):
        done = engine.chat(case.prompt, adapter=adapter, logprobs=True, **case.settings)
        return done.text, done.logprobs


class Responses(Route):
    path, stream_end = "/v1/responses", r'"response\.(completed|incomplete)"'

    def body(self, case):
        return case.fields("max_output_tokens") | {"input": case.prompt}

    def read(self, chunks):
        if len(chunks) > 1:
            return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "response.output_text.delta")
        return "".join(part["text"] for item in chunks[0]["output"] for part in item["content"])

    def alone(self, engine, case, adapter):
        return engine.chat(case.prompt, adapter=adapter, **case.settings).text


class Messages(Route):
    path, stream_end = "/v1/messages", '"message_stop"'
    alone = Responses.alone

    def body(self, case):
        return case.fields() | {"messages": case.messages}

    def read(self, chunks):
        blocks = chunks[0]["content"] if len(chunks) == 1 else [chunk.get("delta", {}) for chunk in chunks]
        return "".join(block.get("text", "") for block in blocks)


class Count(Route):
    share = 1

    def __init__(self, path, field):
        self.path, self._field = path, field

    def body(self, case):
        return {"model": case.adapter, self._field: case.messages}

    def read(self, chunks):
        return chunks[0]["input_tokens"]

    def alone(self, engine, case, adapter):
        return engine.chat(case.prompt, adapter=adapter, max_tokens=1).prompt_tokens


class Classify(Route):
    path, adapter, share = "/classify", "mood", 1

    def body(self, case):
        return {"model": case.adapter, "input": [case.prompt, case.prompt[::-1]]}

    def read(self, chunks):
        return [entry["logits"] for entry in chunks[0]["data"]]

    def alone(self, engine, case, adapter):
        return [engine.classify([text], adapter=adapter)[0].logits for text in self.body(case)["input"]]


class Embeddings(Route):
    path, adapter, share = "/v1/embeddings", "search", 1
    body = Classify.body

    def read(self, chunks):
        return [entry["embedding"] for entry in chunks[0]["data"]]

    def alone(self, engine, case, adapter):
        return [engine.embed([text], adapter=adapter)[0].tolist() for text in self.body(case)["input"]]


ROUTES = [Completions(), Tgi(), Chat(), Responses(), Messages(), Classify(), Embeddings()]
ROUTES += [Count("/v1/responses/input_tokens", "input"), Count("/v1/messages/count_tokens", "messages")]
