import asyncio
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, nullcontext

import httpx2
import psutil
import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families
from soak.crowd import Crowd
from soak.subjects import Subject
from soak.swapping import SwappedAdapter

HELD = ("requests_running", "requests_waiting", "http_in_flight", "kv_blocks_in_use", "adapters_pinned")
HELD += ("window_blocks_in_use", "state_slots_in_use")


@contextmanager
def serving(flags, log):
    """`lorakit serve` in a process of its own, so that its memory can be measured."""
    with log.open("w") as output:
        process = subprocess.Popen([tiny.COMMAND, "serve", "--port", "0", *flags], cwd=log.parent, stderr=output)
    try:
        while "Listening on" not in log.read_text() and process.poll() is None:  # slow, on a busy machine
            time.sleep(0.05)
        assert process.poll() is None, log.read_text()
        yield int(re.search(r"Listening on \S+:(\d+)", log.read_text())[1]), psutil.Process(process.pid)
        process.terminate()
        assert process.wait(30) == 0
        assert "Traceback" not in log.read_text(), f"see {log}"
    finally:
        process.kill()
        process.wait()


def metric(client, name):
    """A counter with labels has no samples until it has counted something."""
    text = client.get("/metrics").text
    assert f"# TYPE lorakit_{name} " in text, f"there is no metric {name}"
    families = text_string_to_metric_families(text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"lorakit_{name}")


def assert_answers_are_those_alone(answers, swapped, cold):
    """Bit for bit, on a version that the adapter had while the request was under way."""
    certain = []
    for answer in answers:
        case, versions = answer.case, {answer.case.adapter}
        if case.adapter in swapped:
            versions = swapped[case.adapter].versions_between(answer.sent, answer.begun)
            certain.append(len(versions) == 1)
        alone = (case.route.alone(cold, case, version) for version in versions)
        assert answer.content in alone, (case, versions)
    assert sum(certain) > len(certain) / 4


@pytest.fixture
def dense(model, adapters, task_adapters):
    return Subject(model, adapters, {name: task_adapters[name] for name in ("mood", "search")})


@pytest.fixture
def soak(compiled, make_engine, tmp_path, eventually):
    """Runs a crowd, checks all but the memory, and gives the crowd back.

    `company(url, process_id)` is a context around the crowd. It gives a function that says whether it is still at work.
    """

    def soak(subject, clients, requests, company=lambda *_: nullcontext(lambda: False), room=None, rest_seconds=0):
        archive = tmp_path / "archive"
        fixed = subject.adapters | subject.task_adapters
        for name, folder in fixed.items():
            shutil.copytree(folder, tmp_path / "fixed" / name)
        shutil.copytree(tmp_path / "fixed", archive)
        originals = subject.adapters.values()
        swapped = {name: SwappedAdapter(tmp_path / name, originals, archive) for name in ("one", "two", "three")}
        # By default too little room for everyone, so that there are 429s, evictions and preemptions.
        flags = list(room or [f"--max-concurrent-requests={clients * 3 // 4}", "--kv-cache-tokens=768"])
        flags += [f"--model={subject.model}", "--device=cpu", f"--adapter-dir={tmp_path / 'fixed'}"]
        flags += ["--speculative-tokens=2", *(f"--adapter={adapter.folder}" for adapter in swapped.values())]
        with (
            serving(flags, tmp_path / "server.log") as (port, process),
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False) as client,
        ):
            crowd = Crowd(port, process, subject, list(swapped.values()))
            with company(f"http://127.0.0.1:{port}", process.pid) as is_at_work:
                asyncio.run(crowd.run(clients, requests, is_at_work, rest_seconds))
            eventually(lambda: not any(metric(client, name) for name in HELD))
            assert metric(client, "adapters_resident") == len(fixed) + len(swapped)
            assert client.get("/health").status_code == 200
            totals = ("cached_tokens", "evictions", "preemptions", "draft_tokens_accepted")
            crowd.counts.update({name: int(metric(client, f"{name}_total")) for name in totals})
        crowd.counts["swaps"] = sum(len(adapter.tenures) - 1 for adapter in swapped.values())
        crowd.counts["damaged swaps"] = sum(adapter.refusals for adapter in swapped.values())
        print(dict(crowd.counts))
        assert all(
            crowd.counts[name] for name in ("valid", "invalid", "hung up", "swaps", "damaged swaps", "cached_tokens")
        )
        cold = make_engine(subject.model, prefix_caching=False, adapters=None, adapter_dir=archive)
        assert_answers_are_those_alone(crowd.answers, swapped, cold)
        return crowd

    return soak
