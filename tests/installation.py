"""Installs the package in the ways that users do, and runs it outside the checkout.

Each case runs the build and downloads packages, so `make test` does not collect this file. Run `make test-install`.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import httpx2
import nbformat
import pytest
import tiny
from packaging.requirements import Requirement

pytestmark = pytest.mark.timeout(1800)

CHECKOUT = Path(__file__).parents[1]
QUESTION, ANSWER = "Customers in Oslo?", "SELECT * FROM customers WHERE city = 'Oslo';"
SLOW_NOTICE = "Running on the slow reference backend"
PROBE = """
import json, sys, lorakit, psutil
with lorakit.Engine(sys.argv[1], device="cpu") as engine:
    engine.generate("The quick", max_tokens=2)
    files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "lorakit"]
    libraries = [each.path for each in psutil.Process().memory_maps()] if psutil.LINUX else []
    print(json.dumps({"backend": engine.stats()["backend"], "files": files, "libraries": libraries}))
"""


def variables_of_a_user(**more):
    foreign = ("LORAKIT_", "PYTHONPATH", "TRITON_", "JUPYTER_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | more


def run(*command, folder, check=True, stdin="", **variables):
    result = subprocess.run(
        command, cwd=folder, env=variables_of_a_user(**variables), input=stdin, capture_output=True, text=True
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


@dataclass(frozen=True)
class Environment:
    root: Path

    def run(self, program, *arguments, **options):
        return run(self.root / "bin" / program, *arguments, folder=self.root, **options)

    def install(self, *arguments, **options):
        return self.run("python", "-m", "pip", "install", "--no-compile", *arguments, **options)

    def has(self, module):
        code = f"import importlib.util; assert importlib.util.find_spec({module!r})"
        return self.run("python", "-c", code, check=False).returncode == 0


def with_requirements(name, extras=()):
    yield (found := distribution(name))
    for each in map(Requirement, found.requires or []):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield from with_requirements(each.name, each.extras)


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment with only pip and torch, which it borrows from this one to spare gigabytes."""
    root = tmp_path.resolve() / "environment"
    venv.create(root, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
    borrowed = (*with_requirements("pip"), *with_requirements("torch"))
    entries = {file.parts[0]: each.locate_file(file.parts[0]) for each in borrowed for file in each.files}
    for name in entries.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(entries[name])
    environment = Environment(root)
    assert not any(map(environment.has, ("lorakit", "transformers")))
    return environment


@pytest.fixture
def source(tmp_path):
    """A copy of what git tracks or would track, so that nothing built in the checkout can help."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", folder=CHECKOUT)
    copy = tmp_path / "source"
    for name in listing.stdout.split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    return copy


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def build(kind, source):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", source.with_name("dist"), folder=source)
    shutil.rmtree(source)
    (built,) = source.with_name("dist").iterdir()
    return built


def assert_runs_on(backend, environment, model):
    found = json.loads(environment.run("python", "-c", PROBE, model).stdout)
    assert found["backend"] == backend
    assert all(Path(file).resolve().is_relative_to(environment.root) for file in found["files"])
    # The core must share torch's OpenMP. sentencepiece has a copy under another name, which only it can bind to.
    shared = [path for path in found["libraries"] if "/sentencepiece.libs/" not in path]
    assert len([path for path in shared if re.search(r"/lib[gi]?omp", path)]) <= 1

    answer = environment.run("lorakit", "generate", QUESTION, "--adapter", "sql", "--device", "cpu")
    assert answer.stdout.strip() == ANSWER
    assert (SLOW_NOTICE in answer.stderr) == (backend == "reference")


def served_answer(environment, flags):
    command = [environment.root / "bin" / "lorakit", "serve", "--port", "0", *flags]
    options = {"cwd": environment.root, "env": variables_of_a_user(), "stderr": subprocess.PIPE, "text": True}
    body = {"model": "plain", "messages": [{"role": "user", "content": tiny.TEXT}], "max_tokens": 8, "temperature": 0}
    with subprocess.Popen(command, **options) as process:
        try:
            log = ""
            while not (url := re.search(r"Listening on (\S+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            reply = httpx2.post(f"{url[1]}/v1/chat/completions", json=body, trust_env=False, timeout=100)
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
    return reply.json()["choices"][0]["message"]["content"]


def notebook_outputs(environment, model, adapter):
    cell = f"""
from lorakit import Engine
engine = Engine({str(model)!r}, device="cpu", adapters={{"plain": {str(adapter)!r}}})
with engine.trace() as trace:
    answer = await engine.achat({tiny.TEXT!r}, adapter="plain", max_tokens=8)
print(answer.text, end="")
"""
    path = environment.root / "first.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, (cell, "trace")))), path)
    environment.install("ipykernel", "nbclient")
    # The user's own kernels would run another Python.
    folders = dict.fromkeys(("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"), str(environment.root / "jupyter"))
    environment.run("jupyter-execute", "--inplace", path, **folders)
    asked, drawn = nbformat.read(path, as_version=4).cells
    printed = "".join(output.text for output in asked.outputs if output.get("name") == "stdout")
    return printed, drawn.outputs[-1].data["text/html"]


@pytest.fixture
def assert_works(environment, model, adapters, engine):
    """The server, the REPL and a notebook give this checkout's answer, with no extra installed."""

    def check():
        assert not any(map(environment.has, ("ray", "opentelemetry.sdk", "flashinfer")))
        assert_runs_on("cpu", environment, model)
        expected = engine.chat(tiny.TEXT, adapter="plain", max_tokens=8).text
        assert expected != engine.chat(tiny.TEXT, max_tokens=8).text

        flags = "--model", model, "--adapter", f"plain={adapters['plain']}", "--device", "cpu"
        assert served_answer(environment, flags) == expected
        chat = environment.run("lorakit", "chat", *flags, "--max-tokens", "8", stdin=tiny.TEXT)
        assert chat.stdout == f"{expected}\n"
        printed, drawn = notebook_outputs(environment, model, adapters["plain"])
        assert (printed, "<svg" in drawn) == (expected, True)

    return check


def assert_the_first_pages_run(environment):
    environment.install("lorakit[trl]")
    empty = environment.root / "empty"
    empty.mkdir()
    python = environment.root / "bin" / "python"
    printed = run(python, "-m", "docs.first_pages", folder=empty, PYTHONPATH=str(CHECKOUT / "tests")).stdout
    assert ANSWER in printed
    assert (empty / "runs/orders.gguf").read_bytes().startswith(b"GGUF")


def test_a_wheel(environment, source, assert_works):
    modules = {f"lorakit/{name}" for name in files_in(source / "lorakit") if "/csrc/" not in name}
    bundled = {f"lorakit/bundled_adapters/{name}" for name in files_in(source / "adapters")}
    core = f"lorakit/backends/cpu/_core{sysconfig.get_config_var('EXT_SUFFIX')}"
    wheel = build("wheel", source)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == {*modules, *bundled, core}
    environment.install(wheel)
    assert_works()
    assert_the_first_pages_run(environment)


def test_an_sdist(environment, source, assert_works):
    tracked = files_in(source)
    for name in (".venv/pyvenv.cfg", "build/stale.o", "lorakit/backends/cpu/_core.stale.so"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).touch()
    sdist = build("sdist", source)
    with tarfile.open(sdist) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} == {*tracked, "PKG-INFO"}
    environment.install(sdist)
    assert_works()


def test_a_git_url(environment, source, assert_works):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run("git", *identity, *command, folder=source)
    environment.install(f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert_works()
    assert_the_first_pages_run(environment)


@pytest.fixture
def without_core(environment, source, tmp_path):
    environment.install(source, CXX=str(tmp_path / "no-compiler"))
    shutil.rmtree(source)
    return environment


def test_without_a_compiler_it_runs_on_the_reference_backend_and_says_so(without_core, model):
    assert_runs_on("reference", without_core, model)


def test_a_missing_extra_names_a_command_that_installs_it(without_core):
    def follow_advice(module, *flags):
        assert not without_core.has(module)
        refusal = without_core.run("lorakit", "serve", "--port", "0", "--model", "./missing", *flags, check=False)
        command = shlex.split(re.search(r"(?s)Run `(.*)`", refusal.stderr)[1])
        # The environment is not activated, so a bare `pip` would be another one's.
        assert Path(command[0]).is_relative_to(without_core.root)
        run(*command, "--no-compile", folder=without_core.root)
        assert without_core.has(module)

    with socket.create_server(("127.0.0.1", 0)) as collector:
        url = f"http://127.0.0.1:{collector.getsockname()[1]}"
        follow_advice("opentelemetry.exporter.otlp.proto.http", "--otlp-endpoint", url)
    follow_advice("ray", "--replicas", "2")


def test_a_compile_error_fails_the_install(environment, source):
    for file in source.glob("lorakit/backends/cpu/csrc/**/*.cpp"):
        file.write_text("#error planted mistake\n")
    result = environment.install("--no-deps", source, check=False)
    assert result.returncode != 0
    assert "planted mistake" in result.stdout + result.stderr
    assert not (environment.root / "bin" / "lorakit").exists()
