"""The requests of a load test, and when each is due. The same seed gives the same ones."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError

# Text suits any server, where token ids would not. Each of these is one token in the common vocabularies.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story "
    "month book eye job word business side kind head house service friend father power hour game line end member law "
    "car city name team minute idea body back face level office door health person art war history party result change"
).split()

_check = Checker(OptionError)


@dataclass(frozen=True)
class Call:
    adapter: str
    prompt: str
    max_tokens: int
    due: float | None = None  # seconds from the start. None is whenever a client is free


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    rate: float | None
    prompt_tokens: int
    shared_prefix: int
    max_tokens: int
    mix: dict[str, float]
    seed: int

    def calls(self) -> list[Call]:
        words = random.Random(f"words {self.seed}")
        timing = random.Random(f"timing {self.seed}")
        prefix = words.choices(_WORDS, k=self.shared_prefix)
        adapters = words.choices(list(self.mix), list(self.mix.values()), k=self.requests)
        calls = []
        due = 0.0
        for adapter in adapters:
            prompt = " ".join(prefix + words.choices(_WORDS, k=self.prompt_tokens))
            if self.rate:
                calls.append(Call(adapter, prompt, self.max_tokens, due))
                due += timing.expovariate(self.rate)
            else:
                calls.append(Call(adapter, prompt, self.max_tokens))
        return calls


def parse_mix(entries: Iterable[str]) -> dict[str, float]:
    """From NAME or NAME=WEIGHT."""
    mix: dict[str, float] = {}
    for entry in entries:
        weighted = entry if "=" in entry else f"{entry}=1"
        name, _, weight = weighted.rpartition("=")
        if name in mix:
            raise OptionError(f"--mix names {name!r} twice. Give it once, with its whole weight.")
        try:
            mix[name] = _check.number(entry, float(weight), 1e-9, 1e9)
        except ValueError:
            raise _check.refuse("--mix", "NAME, or NAME=WEIGHT with a weight above 0", entry) from None
    return mix
