"""What is settled or refused before Ray starts."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from typer.testing import CliRunner

from lorakit.base.errors import OptionError
from lorakit.cli.main import app
from lorakit.replicas import application
from lorakit.replicas.cluster import deployed
from lorakit.replicas.plan import Plan


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    for name in ("ray", "ray.serve"):
        monkeypatch.setitem(sys.modules, name, None)
    with mock.patch.dict(os.environ):
        yield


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
        (["--ray-address", "auto"], "pip install 'lorakit[ray]'"),
        (["--replicas", "0"], "replicas must be"),
        (["--replicas", "2", "--trace", "file"], "/trace"),
    ],
)
def test_the_command_refuses(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(app, ["serve", "--port", "0", *flags]).exception
    assert isinstance(error, OptionError)
    assert message in str(error)


@pytest.mark.parametrize(("version", "serve"), [("2.61.0", None), ("2.9.3", SimpleNamespace())])
def test_a_ray_that_lacks_serve_or_is_too_old_is_refused(monkeypatch, version, serve):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "ray.serve", serve)
    with pytest.raises(OptionError, match=r"Ray Serve 2\.61 or later\. Run `.* -m pip install"):
        application({})


def test_usage_statistics_are_off_by_the_time_that_a_local_ray_is_imported(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with pytest.raises(OptionError), deployed(Plan.parse({})):
        pass
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_replicas_share_this_machine_and_take_a_gpu_each():
    shares = [Plan.parse({"replicas": count}).on_this_machine({"CPU": 5}).cpus for count in (1, 2, 6)]
    assert shares == [5, 2, 0.833]
    machine = {"CPU": 8, "GPU": 2}
    assert Plan.parse({"replicas": 2}).on_this_machine(machine).takes_gpus
    assert not Plan.parse({"replicas": 3, "device": "cpu"}).on_this_machine(machine).takes_gpus
    with pytest.raises(OptionError, match="this machine has 2"):
        Plan.parse({"replicas": 3}).on_this_machine(machine)


def test_a_cluster_is_given_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("my/base", "runs/sql", "off"):
        (tmp_path / folder).mkdir(parents=True)
    given = {"adapter_dir": "runs", "adapters": {"sql": "runs/sql", "json": "team/json"}, "speculative": "off"}
    plan = Plan.parse(given | {"model": "my/base"}).on_a_cluster({})
    assert (plan.model, plan.engine["adapter_dir"]) == (str(tmp_path / "my/base"), str(tmp_path / "runs"))
    assert plan.engine["adapters"] == {"sql": str(tmp_path / "runs/sql"), "json": "team/json"}
    assert plan.engine["speculative"] == "off"
