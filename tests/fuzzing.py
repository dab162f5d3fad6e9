"""What the fuzz tests share: how many cases run, the caps on each, and damage to JSON.

FUZZ_SCALE multiplies the number of cases, as `make fuzz` does. FUZZ_SEED runs one case again, with its traceback.
"""

import copy
import math
import os
import resource
import signal
import traceback
from collections import Counter
from contextlib import contextmanager
from random import Random

import psutil

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
MOST_CPU_SECONDS = 20  # a case takes a fraction of one, unless it is the first to import something
MOST_ADDED_BYTES = 2**30

NUMBERS = [0, 1, -1, 2, 3, 7, 64, 10**5, 2**31, 2**63, 10**30, 10**400, 0.0, 0.5, -1.5, 1e-50, 1e39, math.inf, math.nan]
TEXTS = ["", " ", "x", "7", "\0", "é🙂", "\ud83d", "{", "{}", "[]", "null", "<s>", "{{ x }}", "a" * 5000]
OTHERS = [None, True, False, [], {}, [None], [[]], [0], [1, 2], {"": None}, {"type": "x"}]


class TooSlow(BaseException):
    """No `except Exception` in the product can turn this into a refusal."""


def scaled(count):
    return count * SCALE


def run_cases(check, count):
    """Counts what `check(random, notes)` returns for each seed. It lists in `notes` what it did to its input."""
    if "FUZZ_SEED" in os.environ:
        with capped():
            return Counter([check(Random(int(os.environ["FUZZ_SEED"])), [])])
    outcomes, faults = Counter(), {}
    for seed in range(scaled(count)):
        notes = []
        try:
            with capped():
                outcomes[check(Random(seed), notes)] += 1
        except (Exception, TooSlow) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kind = f"{type(error).__name__} at {place.filename}:{place.lineno}"
            faults.setdefault(kind, []).append(f"  seed {seed}: {notes} {str(error)[:200]!r}")
    print(dict(outcomes))
    report = (f"{kind}, {len(cases)} times\n" + "\n".join(cases[:12]) for kind, cases in faults.items())
    if faults:
        raise AssertionError("\n".join(report))
    return outcomes


@contextmanager
def capped():
    """Stops what would never end or would fill the machine. Waiting for a busy processor does not count."""

    def stop(*_):
        raise TooSlow

    handler = signal.signal(signal.SIGPROF, stop)
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if psutil.LINUX:  # elsewhere that limit leaves out mapped memory
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MOST_ADDED_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def assert_is_clear(message):
    """The product quotes other libraries' errors, so passing the cap on memory could look like a refusal."""
    assert message.strip()
    assert not any(sign in message for sign in ("MemoryError", "allocate memory", "bad_alloc")), message


def damaged(value, random, notes):
    """A copy of a JSON object, in which one or two values at any depth are changed, removed or repeated."""
    value = copy.deepcopy(value)
    for _ in range(random.choice([1, 1, 1, 2])):
        if not (places := list(_places(value))):
            break
        holder, key, path = random.choice(places)
        action = random.choices(["change", "remove", "repeat"], [8, 1, isinstance(holder, list)])[0]
        if action == "remove":
            del holder[key]
        elif action == "repeat":
            holder.insert(key, copy.deepcopy(random.choice(holder)))
        else:
            holder[key] = copy.deepcopy(_other_than(holder[key], [each[at] for each, at, _ in places], random))
        notes.append(f"{path} = {holder[key]!a:.40}" if action == "change" else f"{action} {path}")
    return value


def _places(holder, path=""):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key, f"{path}.{key}"
        if isinstance(value, dict | list):
            yield from _places(value, f"{path}.{key}")


def _other_than(value, neighbours, random):
    """Mostly of the same type, since another seldom gets past the first check."""
    if value is None or random.random() < 0.25:
        return random.choice(random.choice([NUMBERS, TEXTS, OTHERS]))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return random.choice([value + 1, value - 1, value * 2, -value, *NUMBERS])
    alike = [each for each in neighbours if type(each) is type(value)]
    return random.choice(random.choice([alike, TEXTS if isinstance(value, str) else OTHERS]))
