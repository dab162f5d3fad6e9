"""Installs the package in the ways that users do, and runs it outside the checkout.

Each case runs the build, so `make test` does not collect this file. Run it with `make test-install`.
"""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(1200)

CHECKOUT = Path(__file__).parents[1]
QUESTION, ANSWER = "Customers in Oslo?", "SELECT * FROM customers WHERE city = 'Oslo';"
SLOW_NOTICE = "Running on the slow reference backend"
PROBE = """
import json, sys, lorakit
with lorakit.Engine(sys.argv[1], device="cpu") as engine:
    engine.generate("The quick", max_tokens=2)
    files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "lorakit"]
    print(json.dumps({"backend": engine.stats()["backend"], "package": lorakit.__path__[0], "files": files}))
"""


def run(*command, folder, check=True, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LORAKIT_", "PYTHONPATH"))}
    result = subprocess.run(command, cwd=folder, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


@dataclass(frozen=True)
class Environment:
    root: Path

    def run(self, program, *arguments, **options):
        return run(self.root / "bin" / program, *arguments, folder=self.root, **options)

    def pip(self, command, *arguments, **options):
        return self.run("python", "-m", "pip", command, "--no-deps", *arguments, **options)


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment that borrows every package of this one but lorakit, to spare a download of torch."""
    root = tmp_path.resolve() / "environment"
    venv.create(root, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "lorakit" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    environment = Environment(root)
    assert "No module named 'lorakit'" in environment.run("python", "-c", "import lorakit", check=False).stderr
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


def assert_works(environment, model, backend):
    found = json.loads(environment.run("python", "-c", PROBE, model).stdout)
    assert found["backend"] == backend
    assert all(Path(file).resolve().is_relative_to(environment.root) for file in found["files"])
    assert Path(found["package"], "py.typed").is_file()
    bundled = sorted(config.parent.name for config in Path(found["package"]).glob("*/*/adapter_config.json"))
    assert bundled == ["json", "shapes", "sql", "terse"]

    answer = environment.run("lorakit", "generate", QUESTION, "--adapter", "sql", "--device", "cpu")
    assert answer.stdout.strip() == ANSWER
    assert (SLOW_NOTICE in answer.stderr) == (backend == "reference")


def test_a_wheel(environment, source, model, tmp_path):
    environment.pip("wheel", "--wheel-dir", tmp_path / "dist", source)
    shutil.rmtree(source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    environment.pip("install", wheel)
    assert_works(environment, model, "cpu")


def test_an_install_from_a_git_url(environment, source, model):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run("git", *identity, *command, folder=source)
    environment.pip("install", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert_works(environment, model, "cpu")


def test_without_a_compiler_it_runs_on_the_reference_backend_and_says_so(environment, source, model, tmp_path):
    environment.pip("install", source, CXX=str(tmp_path / "no-compiler"))
    shutil.rmtree(source)
    assert_works(environment, model, "reference")


def test_a_compile_error_fails_the_install(environment, source):
    for file in source.glob("lorakit/kernels/csrc/**/*.cpp"):
        file.write_text("#error planted mistake\n")
    result = environment.pip("install", source, check=False)
    assert result.returncode != 0
    assert "planted mistake" in result.stdout + result.stderr
    assert not (environment.root / "bin" / "lorakit").exists()
