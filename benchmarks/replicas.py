"""Replicas: hit rates against random routing, or the latency that they add. Run it with `make bench-ray`."""

import argparse
import os

import psutil
from replica_hits import hits
from replica_latency import latency

from lorakit.base.options import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["hits", "latency"])
    parser.add_argument("--replicas", type=int, default=4, help="for hits")
    parser.add_argument("--requests", type=int, default=500, help="for hits")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for latency. It must have been downloaded")
    parser.add_argument("--pairs", type=int, default=6, help="for latency")
    arguments = parser.parse_args()
    is_isolated = [name for name, card in psutil.net_if_stats().items() if card.isup] == ["lo"]
    if not is_isolated or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise SystemExit("Ray reaches outward at start, so only `make bench-ray` may run this.")
    if arguments.what == "hits":
        hits(arguments.replicas, arguments.requests)
    else:
        latency(arguments.model, arguments.pairs)


if __name__ == "__main__":
    main()
