"""`make soak`. Takes minutes, so its name keeps it out of `make test`. SOAK_REQUESTS sets how many each model gets."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from statistics import median

import heavy_requests
import pytest
from harness.servers import Server
from heavy_requests import SENTENCE, Case, Monitor
from soak import subjects

pytestmark = pytest.mark.timeout(1800)

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "10000"))
# Over the 5,000 requests between the two readings, this is 2 KiB each.
MOST_GROWTH_MEBIBYTES = 10
# These routes would join messages of one role into a prompt that fits.
MANY_MESSAGES = [{"role": role, "content": "a"} for role in ("assistant", "user")] * 30_000
HEAVY = heavy_requests.CASES | {
    "60000-items": Case("/v1/responses", lambda: {"input": MANY_MESSAGES, "max_output_tokens": 1}, clients=3),
    "60000-turns": Case("/v1/messages", lambda: {"messages": MANY_MESSAGES, "max_tokens": 1}, clients=3),
    "10-MB-to-count": Case("/v1/responses/input_tokens", lambda: {"input": SENTENCE * 225_000}, clients=3),
    "2048-texts": Case("/v1/embeddings", lambda: {"input": [SENTENCE] * 2048, "pooling": "mean"}),
}


@contextmanager
def watching(url, process_id, cases=()):
    """Kills a server that passes 4 GB. Meanwhile it sends the heavy cases, one after another."""
    server = Server(url, process_id, 0, None)
    with closing(Monitor(server)) as monitor, ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send_each, server, cases)
        yield lambda: not sending.done()
        sending.result()
    print(f"At most {monitor.peak_bytes / 1e6:.0f} MB, and {monitor.worst_seconds:.2f} s for /health")


def send_each(server, cases):
    for name in cases:
        case = HEAVY[name]
        body = json.dumps(case.make_body()).encode()
        with ThreadPoolExecutor(case.clients) as pool:
            sent = [pool.submit(heavy_requests.send, server, case, body) for _ in range(case.clients)]
        statuses = {each.result() for each in sent}
        print(f"{name}: {', '.join(sorted(statuses))}")
        # A 429 for all of them would have tested nothing.
        assert statuses - {"429"}, name
        assert statuses <= {"200", "400", "413", "422", "429", "left"}, name


@pytest.mark.parametrize("make", [None, subjects.with_experts, subjects.with_state], ids=["dense", "experts", "state"])
def test_a_crowd(soak, dense, make, tmp_path_factory):
    subject = make(tmp_path_factory.mktemp("subject")) if make else dense
    crowd = soak(subject, clients=min(256, REQUESTS // 16), requests=REQUESTS, company=watching)
    # In the first quarter, the pool and the trace are still filling.
    readings, quarter = crowd.resident_mebibytes, len(crowd.resident_mebibytes) // 4
    early, late = median(readings[quarter : 2 * quarter]), median(readings[-quarter:])
    print(f"Resident memory: {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")
    assert late - early < MOST_GROWTH_MEBIBYTES
    assert all(crowd.counts[name] for name in ("turned away", "evictions", "preemptions", "draft_tokens_accepted"))


def test_heavy_requests_beside_ordinary_ones(soak, tmp_path_factory):
    subject = subjects.with_images(tmp_path_factory.mktemp("subject"), heavy_requests.CONTEXT)
    room = [f"--kv-cache-tokens={heavy_requests.CONTEXT}"]
    soak(subject, clients=16, requests=100, company=partial(watching, cases=HEAVY), room=room, rest_seconds=3)
