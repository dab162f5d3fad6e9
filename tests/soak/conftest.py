import asyncio
import re
import subprocess
from contextlib import contextmanager

import httpx2
import psutil
import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families
from soak.crowd import Crowd
from soak.swapping import SwappedAdapter

HELD = ("requests_running", "requests_waiting", "http_in_flight", "kv_blocks_in_use", "adapters_pinned")


@contextmanager
def serving(flags, log, eventually):
    """`lorakit serve` in a process of its own, so that its memory can be measured."""
    with log.open("w") as output:
        process = subprocess.Popen([tiny.COMMAND, "serve", "--port", "0", *flags], cwd=log.parent, stderr=output)
    try:
        eventually(lambda: "Listening on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield int(re.search(r"Listening on \S+:(\d+)", log.read_text())[1]), psutil.Process(process.pid)
        process.terminate()
        assert process.wait(30) == 0
        assert "Traceback" not in log.read_text(), f"see {log}"
    finally:
        process.kill()
        process.wait()


def metric(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    values = [sample.value for family in families for sample in family.samples if sample.name == f"lorakit_{name}"]
    assert values, f"there is no metric {name}"
    return sum(values)


def assert_answers_are_those_alone(answers, swapped, cold):
    """Bit for bit, on a version that the adapter had while the request was under way."""
    certain = []
    for answer in answers:
        case, versions = answer.case, {answer.case.adapter}
        if case.adapter in swapped:
            versions = swapped[case.adapter].versions_between(answer.sent, answer.begun)
            certain.append(len(versions) == 1)
        ask = cold.chat if case.route == "chat" else cold.generate
        alone = (ask(case.prompt, adapter=version, logprobs=True, **case.settings) for version in versions)
        assert (answer.text, answer.logprobs) in ((done.text, done.logprobs) for done in alone), (case, versions)
    assert sum(certain) > len(certain) / 4


@pytest.fixture
def soak(compiled, model, adapters, make_engine, tmp_path, eventually):
    """Runs a crowd, checks all but the memory, and gives the crowd back."""

    def soak(clients, requests):
        (archive := tmp_path / "archive").mkdir()
        swapped = {
            name: SwappedAdapter(tmp_path / name, adapters.values(), archive) for name in ("one", "two", "three")
        }
        # Too little room for everyone, so that there are 429s, evictions and preemptions.
        flags = [f"--max-concurrent-requests={clients * 3 // 4}", "--kv-cache-tokens=768"]
        flags += [f"--model={model}", "--device=cpu", f"--adapter-dir={adapters['plain'].parent}"]
        flags += ["--speculative-tokens=2", *(f"--adapter={adapter.folder}" for adapter in swapped.values())]
        with (
            serving(flags, tmp_path / "server.log", eventually) as (port, process),
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False) as client,
        ):
            crowd = Crowd(port, process, list(adapters), list(swapped.values()))
            asyncio.run(crowd.run(clients, requests))
            eventually(lambda: not any(metric(client, name) for name in HELD))
            assert metric(client, "adapters_resident") == len(adapters) + len(swapped)
            assert client.get("/health").status_code == 200
            totals = ("cached_tokens", "evictions", "preemptions", "draft_tokens_accepted")
            crowd.counts.update({name: int(metric(client, f"{name}_total")) for name in totals})
        crowd.counts["swaps"] = sum(len(adapter.tenures) - 1 for adapter in swapped.values())
        crowd.counts["damaged swaps"] = sum(adapter.refusals for adapter in swapped.values())
        print(dict(crowd.counts))
        assert all(
            crowd.counts[name] for name in ("valid", "invalid", "hung up", "swaps", "damaged swaps", "cached_tokens")
        )
        assert_answers_are_those_alone(crowd.answers, swapped, make_engine(prefix_caching=False, adapter_dir=archive))
        return crowd

    return soak
