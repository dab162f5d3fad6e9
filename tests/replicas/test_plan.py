"""What is refused before Ray is imported."""

import sys

import pytest
from typer.testing import CliRunner

from lorakit.cli.main import app
from lorakit.errors import OptionError
from lorakit.replicas import application


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replicas": 2, "threads": 1, "api_key": "key"}, r"pip install 'lorakit\[ray\]'"),
        ({"replicas": 0}, "replicas must be"),
        ({"adaptor_dir": "x"}, "Did you mean 'adapter_dir'"),
        ({"dtype": "int3"}, "dtype must be"),
        ({"device": "cuda:1"}, "Ray chooses"),
    ],
)
def test_the_application_refuses(arguments, message):
    with pytest.raises(OptionError, match=message):
        application(arguments)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replicas", "2"], "pip install 'lorakit[ray]'"),
        (["--ray-address", "127.0.0.1:6379"], "pip install 'lorakit[ray]'"),
        (["--replicas", "0"], "replicas must be"),
        (["--replicas", "2", "--trace", "file"], "/trace"),
    ],
)
def test_the_command_refuses(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(app, ["serve", "--port", "0", *flags]).exception
    assert isinstance(error, OptionError)
    assert message in str(error)
