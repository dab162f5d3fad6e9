"""The example notebooks, and the engine's life in a notebook, in a real Jupyter kernel."""

import ast
import os
import re
import socket
from pathlib import Path

import httpx2
import nbformat
import pytest
import tiny
from docs.pages import blocks_of
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[1] / "examples"
NOTEBOOKS = ["1_tour", "2_tutorial", "3_mend_a_cache_miss", "4_ask_about_a_picture"]


@pytest.fixture(autouse=True)
def jupyter_folders(monkeypatch, tmp_path):
    """Keeps the user's kernels, profile and history out of the tests, and the tests out of them."""
    for name in ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


def read(name):
    return nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)


def execute(name, folder=EXAMPLES):
    """What the notebook printed, and the HTML that it drew."""
    notebook = NotebookClient(read(name), resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    return printed, [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]


def test_every_notebook_is_tested_and_stored_without_outputs():
    assert sorted(path.stem for path in EXAMPLES.glob("*.ipynb")) == NOTEBOOKS
    for name in NOTEBOOKS:
        nbformat.validate(notebook := read(name))
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_tutorials_notebook_trains_as_its_page_does():
    page = [block.code.strip() for block in blocks_of("docs/tutorial.md") if block.language == "python"]
    cells = [cell.source.removesuffix(";") for cell in read("2_tutorial").cells if cell.cell_type == "code"]
    assert cells[:2] == page[:2]


@pytest.mark.real_model
@pytest.mark.timeout(600)
class TestExamples:
    def test_the_tour_mixes_adapters_and_draws_every_view(self):
        printed, views = execute("1_tour")
        assert "sql: SELECT COUNT(*) FROM orders WHERE total > 100;" in printed
        assert 'json: {"product": "lamps", "quantity": 12, "city": "Oslo", "month": "May"}' in printed
        assert "'json', 'sql', 'terse', 'triage']" in printed
        completion, comparison, trace, engine = views
        assert ("SELECT" in completion, "Paris" in comparison, "<svg" in trace, "terse" in engine) == (True,) * 4

    @pytest.mark.slow
    def test_the_tutorial_goes_from_training_to_export(self, tmp_path, monkeypatch):
        pytest.importorskip("trl")
        monkeypatch.setenv("PATH", str(Path(tiny.COMMAND).parent), prepend=os.pathsep)
        printed, views = execute("2_tutorial", tmp_path)
        order = '{"item": "lamps", "count": 12, "city": "Oslo"}'
        assert re.search(r"checkpoint-[468] is the best", printed)
        assert "worse than the base on 3 of 15 rows" in views[-1]
        assert "What is the capital of Japan? -> {" in printed
        assert f"orders: {order}" in printed
        assert "base: The capital of Japan is Tokyo." in printed
        assert f"merged: {order}" in printed
        assert (tmp_path / "runs/orders.gguf").read_bytes().startswith(b"GGUF")

    def test_the_cache_miss_is_explained_and_mended(self):
        printed, views = execute("3_mend_a_cache_miss")
        shares = [int(hit) / int(whole) for hit, whole in re.findall(r"(\d+) of (\d+) prompt tokens cached", printed)]
        assert [share > 0.7 for share in shares] == [False, False, False, False, True, True]
        assert "differs from an earlier prompt" in printed
        assert ["<svg" in view for view in views] == [True, True]

    def test_the_vision_adapter_describes_a_picture_that_is_encoded_once(self):
        printed, views = execute("4_ask_about_a_picture")
        assert "shapes: red circle, top" in printed
        assert "Images: 1 tile from the image cache." in printed
        assert ["<img" in view for view in views] == [True, True]


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel(startup_timeout=100)

    def run(self, code, interrupt_at=None):
        """The cell's value, or its error's name. It is interrupted when it prints `interrupt_at`."""
        values = [None]

        def receive(message):
            content = message["content"]
            if message["msg_type"] == "execute_result":
                values.append(content["data"]["text/plain"])
            elif interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=receive, stop_on_error=False, timeout=100)["content"]
        if interrupt_at:
            return reply.get("ename")
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
        return values[-1] and ast.literal_eval(values[-1])

    def tab(self, code):
        return self.client.complete(code, reply=True, timeout=100)["content"]["matches"]

    def help(self, code):
        return self.client.inspect(code, reply=True, timeout=100)["content"]["data"]["text/plain"]


@pytest.fixture
def kernel():
    kernel = Kernel()
    kernel.run("import asyncio, psutil\nfrom lorakit import Engine")
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def engine_cell(model):
    return f"engine = Engine({str(model)!r}, device='cpu')"


def test_await_and_blocking_calls_work_at_the_top_of_a_cell(kernel, model, engine):
    expected = [engine.chat(question, max_tokens=8).text for question in ("One", "Two")]
    kernel.run(engine_cell(model))
    gather = "await asyncio.gather(*(engine.achat(question, max_tokens=8) for question in ('One', 'Two')))"
    assert kernel.run(f"[answer.text for answer in {gather}]") == expected
    stream = "[delta.text async for delta in engine.achat('One', max_tokens=8, stream=True)]"
    assert kernel.run(f"[''.join({stream}), engine.chat('Two', max_tokens=8).text]") == expected


def test_tab_completes_settings_and_results_and_help_explains_them(kernel, model):
    kernel.run(f"from lorakit import Request\n{engine_cell(model)}")
    assert kernel.tab("Engine(kv_") == ["kv_cache_tokens="]
    assert kernel.tab('engine.chat("a", max_') == ["max_tokens="]
    assert kernel.tab('Request("a", temp') == ["temperature="]
    assert {"text", "finish_reason"} <= set(kernel.tab('engine.chat("a").'))
    assert "top_k: Sample only from this many of the likeliest tokens." in kernel.help("engine.chat")


def test_an_interrupted_cell_cancels_its_request_and_the_next_is_unharmed(kernel, tmp_path, make_engine, eventually):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=100_000)
    cold = make_engine(model).chat(tiny.TEXT, max_tokens=8, logprobs=True)
    kernel.run(engine_cell(model))
    kernel.run(
        "endings = []\n"
        "engine.on('finish', lambda event: endings.append(event.finish_reason))\n"
        "engine.on('decode', lambda event: event.position == 200 and print('under way', flush=True));"
    )
    endless = f"{tiny.TEXT!r}, max_tokens=90_000, ignore_eos=True"
    for cell in (
        f"engine.chat({endless})",
        f"for delta in engine.chat({endless}, stream=True): pass",
        f"await engine.achat({endless})",
        f"async for delta in engine.achat({endless}, stream=True): pass",
    ):
        assert kernel.run(cell, interrupt_at="under way") in ("KeyboardInterrupt", "CancelledError"), cell
        eventually(lambda: kernel.run("endings, engine.stats()['kv_blocks_in_use']") == (["cancelled"], 0))
        assert kernel.run(f"engine.chat({tiny.TEXT!r}, max_tokens=8, logprobs=True).logprobs") == cold.logprobs
        kernel.run("endings.clear()")


def test_running_the_engine_cell_again_does_not_double_the_memory(kernel, tmp_path):
    # Large enough that its weights stand far above the noise in a process's memory.
    model = tiny.make_model(tmp_path / "model", hidden_size=768, intermediate_size=8192)
    cell = f"{engine_cell(model)}\nwith engine.trace() as trace:\n    answer = await engine.achat('One', max_tokens=2)"
    sizes = []
    kernel.run("import gc\ngc.disable()")  # a user cannot count on a collection either
    for _ in range(4):
        kernel.run(cell)
        sizes.append(kernel.run("psutil.Process().memory_info().rss"))
    assert max(sizes) - sizes[0] < kernel.run("engine.stats()['weight_bytes']") / 2


def test_a_server_runs_beside_the_notebook_and_its_cell_can_run_again(kernel, model, engine):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    expected = engine.generate("One", max_tokens=8).text
    request = {"url": f"http://127.0.0.1:{port}/v1/completions", "trust_env": False, "timeout": 100}
    request["json"] = {"prompt": "One", "max_tokens": 8, "temperature": 0}
    for _ in range(2):
        kernel.run(f"{engine_cell(model)}\nserver = engine.serve(port={port})")
        assert httpx2.post(**request).json()["choices"][0]["text"] == expected
        assert kernel.run(f"import httpx2\nhttpx2.post(**{request}).json()['choices'][0]['text']") == expected
    kernel.run("server.close()")
    with pytest.raises(httpx2.ConnectError):
        httpx2.post(**request)
    assert kernel.run("engine.generate('One', max_tokens=8).text") == expected
