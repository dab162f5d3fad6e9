"""Which image URLs reach the engine, and what is fetched. The only host is one that these tests run."""

import base64
import gzip
import io
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny_vision

from lorakit.engine.intake.intake import Intake
from lorakit.models.vision import sources
from lorakit.server import limits

PICTURE = tiny_vision.picture(1, (8, 8))
PICTURE.save(_file := io.BytesIO(), "PNG")
CONTENT = _file.getvalue()


class Images(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, body = {
            "/moved": (302, {"Location": "/image"}, b""),
            "/missing": (404, {}, b""),
            "/declared": (200, {"Content-Length": str(2**30)}, b""),
            "/endless": (200, {}, CONTENT * 99),
            "/packed": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"0" * 100_000)),
            "/silent": (200, {}, b""),
        }.get(self.path, (200, {}, CONTENT))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)
            if self.path in ("/silent", "/declared"):
                self.rfile.read(1)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Images) as server:
        server.asked, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def given(monkeypatch):
    """The URLs that the engine is given. It answers without them."""
    urls, prepare = [], Intake.prepare

    def record(self, messages, *more):
        urls.extend(part["image_url"]["url"] for part in messages[0].prompt[0]["content"])
        return prepare(self, "Hello", *more)

    monkeypatch.setattr(Intake, "prepare", record)
    return urls


def ask(served, *urls, **more):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return served.post(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | more
    )


def test_by_default_only_data_urls_pass(shared, host, given, tmp_path):
    for url in (
        str(tmp_path / "a.png"),
        "a.png",
        "",
        f"file://{tmp_path}/a.png",
        f"//{host.address}/a",
        " data:,",
        "http://",
    ):
        assert "must be a data URL" in ask(shared, url).text, url
    assert "--allow-image-host" in ask(shared, f"http://{host.address}/image").text
    assert "limit is 16" in ask(shared, *["data:,"] * 17).text
    assert (given, host.asked) == ([], [])
    assert (ask(shared, "data:image/png;base64,AAAA").status_code, given) == (200, ["data:image/png;base64,AAAA"])


def test_only_an_allowed_host_and_port_is_fetched_from(serve, host, given):
    url = f"http://{host.address}/image"
    served = serve(allow_image_host=host.address)
    other_name = url.replace("127.0.0.1", "localhost")
    for urls in ([url, other_name], [other_name.replace("//", f"//{host.address}@")]):
        assert "not fetched from localhost" in ask(served, *urls).text
    assert "not fetched" in ask(serve(served.engine, allow_image_host="127.0.0.1"), url).text
    assert host.asked == []
    assert ask(served, url).status_code == 200
    assert [base64.b64decode(each.partition(";base64,")[2]) for each in given] == [CONTENT]


def test_a_fetch_is_capped_and_follows_no_redirect(serve, host, given, monkeypatch):
    served = serve(allow_image_host=host.address)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1000)
    refusals = {
        "/moved": "not followed",
        "/missing": "404",
        "/declared": "over the limit",
        "/endless": "over the limit",
    }
    for path, message in refusals.items():
        response = ask(served, f"http://{host.address}{path}")
        assert (response.status_code, message in response.text) == (400, True), path
    assert (host.asked, given) == (list(refusals), [])
    ask(served, f"http://{host.address}/packed")
    assert len(given[0]) < 1000
    monkeypatch.setattr(limits, "MOST_BODY_BYTES", 1000)
    assert "Together" in ask(served, *[f"http://{host.address}/image"] * 3).text
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.05)
    assert "took over" in ask(served, f"http://{host.address}/silent").text


def test_a_vision_model_sees_sent_and_fetched_images_alike(serve, make_engine, shared, host, tmp_path):
    engine = make_engine(tiny_vision.Model(tmp_path, "idefics3").folder, prefix_caching=False)
    served, data_url = (
        serve(engine, allow_image_host=host.address),
        f"data:image/png;base64,{base64.b64encode(CONTENT).decode()}",
    )
    asking = [{"role": "user", "content": []}]
    scores = [
        engine.chat(asking, images=[each], max_tokens=1, logprobs=True).logprobs
        for each in (PICTURE, tiny_vision.picture(2))
    ]
    for url in (data_url, f"http://{host.address}/image"):
        reply = served.openai.chat.completions.create(
            model=engine.model,
            messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}],
            max_tokens=1,
            temperature=0,
            logprobs=True,
        )
        assert [entry.logprob for entry in reply.choices[0].logprobs.content] == scores[0] != scores[1]
    assert 'lorakit_image_tiles_total{source="image_cache"}' in served.http.get("/metrics").text
    assert [ask(served, "data:image/png;base64,AAAA").status_code, ask(shared, data_url).status_code] == [400, 400]


def test_the_newer_apis_see_the_same_image(serve, make_engine, tiled, host):
    engine = make_engine(tiled.folder)
    served = serve(engine, allow_image_host=host.address)
    data = base64.b64encode(CONTENT).decode()
    expected, other = (engine.chat("What?", images=[each], max_tokens=8) for each in (PICTURE, tiny_vision.picture(2)))
    assert expected.text != other.text
    greedy = {"model": "base", "extra_body": {"temperature": 0}}

    for url in (f"data:image/png;base64,{data}", f"http://{host.address}/image"):
        content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
        asking = [{"role": "user", "content": content}]
        assert served.openai.responses.create(input=asking, max_output_tokens=8, **greedy).output_text == expected.text

    for source in ({"type": "base64", "media_type": "image/png", "data": data}, {"type": "url", "url": url}):
        asking = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]}]
        assert (
            served.anthropic.messages.create(messages=asking, max_tokens=8, **greedy).content[0].text == expected.text
        )
        assert served.anthropic.messages.count_tokens(messages=asking, **greedy).input_tokens == expected.prompt_tokens


@pytest.mark.parametrize("kind", ["input_audio", "video_url"])
def test_audio_and_video_are_refused_by_name(shared, kind):
    reply = shared.post("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": kind, kind: {}}]}]})
    assert (reply.status_code, kind in reply.text) == (400, True)
