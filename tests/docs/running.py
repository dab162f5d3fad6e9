"""Runs a page as its reader would: from top to bottom, in one checkout, one environment and one Python namespace."""

import ast
import asyncio
import io
import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack, chdir, redirect_stdout, suppress
from unittest import mock

from docs.checkout import make_checkout
from docs.pages import blocks_of, commands_of
from docs.reductions import reduced

from lorakit import Engine

TYPED = "Ship 12 lamps to Oslo in May.\n"  # for a command that waits for the keyboard

_SERVES = re.compile(r"\b(lorakit|make) serve\b")
_SERVER = re.compile(r"(http://)?(localhost|127\.0\.0\.1):8000")
_OTHER_ADDRESS = re.compile(r"://|localhost|\d+(\.\d+){3}|--(host|port)|\bhost=|\.serve\((?!port=(8000|0)\b)")
_DEFAULTS_TO_THE_SERVER = re.compile(r"lorakit adapters (un)?load(?!.*--url)")


def run_page(page, folder, on_ray=False):
    blocks = [block for block in blocks_of(page) if block.runs(on_ray)]
    assert blocks, f"{page} has nothing to run"
    run_blocks(blocks, folder)


def run_blocks(blocks, folder):
    follow(blocks, make_checkout(folder), programs=folder / ".venv/bin")


def follow(blocks, folder, programs):
    with chdir(folder), mock.patch.dict(os.environ), ExitStack() as held:
        _set_environment(folder, programs)
        reader = _Reader(folder, held)
        for block in blocks:
            print(f"--- {block.place}")
            output = reader.run(block)
            for text in block.prints:
                assert text in output, f"{block.place} did not print {text!r}"


def _set_environment(folder, programs):
    for name in [name for name in os.environ if name.startswith("LORAKIT_")]:
        del os.environ[name]
    (folder / ".curlrc").write_text("fail\nsilent\nshow-error\n")  # or a refusal would pass
    os.environ.update(
        PATH=f"{programs}{os.pathsep}{os.environ['PATH']}",
        MAKEFLAGS="",
        ARGS="",  # make exports those meant for pytest, and the README runs make again
        CURL_HOME=str(folder),
        JUPYTER_RUNTIME_DIR=str(folder),
        no_proxy=f"127.0.0.1,{os.environ.get('no_proxy', '')}",
        COLUMNS="200",
        LORAKIT_PORT="0",
    )


class _Reader:
    def __init__(self, folder, held):
        self._folder = folder
        self._namespace = {"__name__": "__main__"}
        self._server = held.enter_context(ExitStack())
        self._url = None
        held.callback(self._close_engines)

    def run(self, block):
        if block.language == "python":
            return self._run_python(block)
        return "".join(map(self._run_command, commands_of(block)))

    def _on_our_server(self, code):
        """A page says port 8000, where anything may be listening. Its own server is on a free one."""
        code = _DEFAULTS_TO_THE_SERVER.sub(r"\g<0> --url localhost:8000", code)
        assert not _OTHER_ADDRESS.search(_SERVER.sub("", code)), f"Only the default address can be replaced: {code}"
        assert self._url or not _SERVER.search(code), f"The page has started no server for this: {code}"
        return _SERVER.sub(self._url or "", code).replace("port=8000", "port=0")

    def _run_python(self, block):
        code = compile(self._on_our_server(block.code), block.place, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with redirect_stdout(io.StringIO()) as output:
            if (awaited := eval(code, self._namespace)) is not None:
                asyncio.run(awaited)
        print(output.getvalue())
        return output.getvalue()

    def _run_command(self, typed):
        command = re.sub(r"^make ", "make -o .venv/.installed ", reduced(self._on_our_server(typed)))
        print(f"$ {command}")
        if _SERVES.search(typed):
            return self._serve(command)
        log, variables = self._folder / ".log", self._folder / ".variables"
        with ExitStack() as held:
            process = _start(f"{command} && env -0 > {variables}", log, held)
            process.communicate(TYPED)
        print(output := log.read_text())
        assert process.returncode == 0, f"This failed: {typed}"
        os.environ.update(each.split("=", 1) for each in variables.read_text().split("\0") if each)
        return output

    def _serve(self, command):
        """As in a second terminal, until the page ends or starts another."""
        self._server.close()
        log = self._folder / ".server-log"
        self._server.callback(lambda: print(log.read_text()))
        process = _start(command, log, self._server)
        while not (found := re.search(r"Listening on (http://127\.0\.0\.1:\d+)\n", log.read_text())):
            assert process.poll() is None, f"This failed: {command}"
            time.sleep(0.1)
        self._url = found[1]
        return log.read_text()

    def _close_engines(self):
        for value in self._namespace.values():
            if isinstance(value, Engine):
                value.close()


def _start(command, log, held):
    with log.open("w") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        process = subprocess.Popen(["bash", "-o", "pipefail", "-c", command], text=True, process_group=0, **streams)
    held.enter_context(process)
    held.callback(_stop, process)
    return process


def _stop(process):
    """With its children, such as the server under make."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
