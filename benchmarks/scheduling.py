"""What scheduling and bookkeeping cost for each token, at the usual size and at ten times that. No tensors are made."""

import random
import time
from dataclasses import dataclass
from functools import partial

from harness.measuring import interleaved, ratios, report

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.hooks import Hooks
from lorakit.base.settings import Sampling
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.cache.records import CachePlan
from lorakit.engine.images.cache import ImageCache
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.sequence import Sequence
from lorakit.lora.memory import AdapterMemory


@dataclass(frozen=True)
class Size:
    requests: int
    prompt_tokens: int
    new_tokens: int
    cached_blocks: int
    is_shared: bool = False


# The usual size and the tenfold one.
CASES = {
    "long prompts": (Size(16, 800, 64, 10_000), Size(160, 8_000, 64, 100_000)),
    "one shared prefix": (Size(16, 800, 64, 10_000, is_shared=True), Size(160, 8_000, 64, 100_000, is_shared=True)),
    "long answers": (Size(16, 16, 800, 10_000), Size(160, 16, 8_000, 100_000)),
}


def sequence_of(tokens: list[int], new_tokens: int) -> Sequence:
    unused = dict.fromkeys(("adapter", "lease", "text", "tokenizer"))
    unused |= {"end_tokens": frozenset(), "seed": 0, "adapter_start": 0, "vocabulary_size": 0, "long_rope": False}
    return Sequence(
        id="", tokens=tokens, prompt_length=len(tokens), max_tokens=new_tokens, sampling=Sampling(), **unused
    )


def run(scheduler: Scheduler, sequences: list[Sequence]) -> int:
    """Steps until all have ended. Gives how many tokens they had."""
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        for span in scheduler.schedule():
            sequence = span.sequence
            if span.stop == len(sequence.tokens):
                sequence.tokens.append(id(sequence) % 30_000)
            scheduler.cache_manager.commit(sequence, span.stop)
            if sequence.generated == sequence.max_tokens:
                scheduler.remove(sequence)
    return sum(len(sequence.tokens) for sequence in sequences)


def microseconds_a_token(size: Size, seed: int) -> float:
    """The cache starts full of cached blocks, so that every new block evicts one."""
    words, reporter = partial(random.Random(seed).choices, range(30_000)), Reporter(Hooks())
    cache_manager = CacheManager(CachePlan(size.cached_blocks), True, reporter)
    images = ImageEncoder(None, ImageCache(0), reporter, 1)
    scheduler = Scheduler(cache_manager, AdapterMemory(0, reporter.hooks), images, reporter, 256, 256)
    run(scheduler, [sequence_of(words(k=100 * BLOCK_TOKENS), 1) for _ in range(size.cached_blocks // 100)])
    shared = words(k=size.prompt_tokens - BLOCK_TOKENS) if size.is_shared else []
    prompts = [shared + words(k=size.prompt_tokens - len(shared)) for _ in range(size.requests)]
    sequences, started = [sequence_of(prompt, size.new_tokens) for prompt in prompts], time.process_time()
    tokens = run(scheduler, sequences)
    return 1e6 * (time.process_time() - started) / tokens


def main() -> None:
    for label, sizes in CASES.items():
        usual, tenfold = interleaved(*(partial(microseconds_a_token, size) for size in sizes), 3)
        report(f"{label}, usual", usual, "us")
        report(f"{label}, tenfold", tenfold, "us")
        report(f"{label}, tenfold over usual", ratios(tenfold, usual), "x")


if __name__ == "__main__":
    main()
