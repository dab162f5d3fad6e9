"""`make soak`. Takes minutes, so its name keeps it out of `make test`."""

from statistics import median

import pytest

# Over the 5,000 requests between the two readings, this is 2 KiB each.
MOST_GROWTH_MEBIBYTES = 10


@pytest.mark.timeout(1800)
def test_the_full_soak(soak):
    crowd = soak(clients=256, requests=10_000)
    # In the first quarter, the pool and the trace are still filling.
    readings, quarter = crowd.resident_mebibytes, len(crowd.resident_mebibytes) // 4
    early, late = median(readings[quarter : 2 * quarter]), median(readings[-quarter:])
    print(f"Resident memory: {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")
    assert late - early < MOST_GROWTH_MEBIBYTES
    assert all(crowd.counts[name] for name in ("turned away", "evictions", "preemptions", "draft_tokens_accepted"))
