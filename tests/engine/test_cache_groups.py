"""What is kept of sliding windows and of recurrent state, with no model behind it."""

import random

import pytest
from cache_simulation import Simulation

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.engine.cache.costs import CacheCosts, CachePlanner

GEMMA = CacheCosts(full_token_bytes=1, window_token_bytes=5, window=1024, slot_bytes=0)
RECURRENT = CacheCosts(full_token_bytes=1, window_token_bytes=0, window=0, slot_bytes=1)


def plan_for(costs, tokens, span_tokens=256):
    return CachePlanner(costs, 2**17, span_tokens, state_bytes=2**30, is_resident=False).plan(tokens)


def words(count, seed):
    return random.Random(seed).choices(range(1000), k=count)


@pytest.mark.parametrize("seed", range(24))
def test_every_block_and_slot_holds_what_its_reader_expects(seed):
    generator = random.Random(seed)
    window, slot_bytes = [(24, 0), (0, 1), (17, 1)][seed % 3]
    plan = plan_for(CacheCosts(1, 1, window, slot_bytes), 320, span_tokens=generator.choice([7, 16, 50]))
    # Smaller than any real plan, down to what one sequence needs.
    plan = plan._replace(window_blocks=window and generator.randint(7, 14), state_slots=slot_bytes * (4 + seed))
    simulation = Simulation(plan, prefix_caching=seed < 21, guesses=generator.choice([3, 20]), seed=seed)
    scheduler, sequences = simulation.scheduler, []
    for _ in range(600):
        roll = generator.random()
        if roll < 0.1 and len(scheduler.waiting) < 4:
            prompt = words(generator.randrange(170), generator.randrange(2)) + words(3, generator.randrange(4))
            salt = generator.choice([None, None, None, "salt"])
            sequences.append(simulation.submit(prompt, generator.randrange(1, 140), salt, generator.choice([0, 21])))
        elif roll < 0.11 and sequences:
            scheduler.remove(generator.choice(sequences[-6:]))
        elif roll < 0.113:
            simulation.manager.clear()
        else:
            simulation.step()
    simulation.drain()

    assert [pool.in_use for pool in simulation.manager.usage()] == [0, 0, 0]
    assert min(scheduler.preemptions, simulation.seen["accepted"], simulation.seen["rejected"]) > 0
    assert any(sequence.cached_tokens for sequence in sequences) == (seed < 21)


@pytest.mark.parametrize("tokens", [16, 40, 700, 9000])
def test_the_longest_request_that_a_pool_accepts_ends(tokens):
    simulation = Simulation(plan_for(CacheCosts(0, 1, 100, 2**40), tokens), guesses=4)
    sequences = [simulation.submit(words(tokens - 10, seed % 2), 10) for seed in range(3)]
    simulation.drain()
    assert [sequence.generated for sequence in sequences] == [10] * 3


@pytest.mark.parametrize("pool_tokens", [33_000, 2**21])
def test_a_long_sequence_on_gemmas_pattern_takes_under_a_quarter_and_a_second_question_hits(pool_tokens):
    simulation, document = Simulation(plan_for(GEMMA, pool_tokens)), words(32_768 - 128, 0)
    simulation.ask(document + words(100, 1), 28)
    usage, without_freeing = simulation.manager.usage(), GEMMA.kv_bytes(2048, 2048)
    assert GEMMA.kv_bytes(2048, simulation.most_window_blocks) < without_freeing / 4
    touched = len({block for block, _ in simulation.windowed})
    assert touched == usage.window_blocks.held + 1  # the last was never full
    assert GEMMA.kv_bytes(usage.blocks.held, touched) < without_freeing / 4
    assert simulation.ask(document + words(30, 2)).cached_tokens == len(document)


@pytest.mark.parametrize("costs", [GEMMA, RECURRENT])
def test_a_document_outlasts_a_longer_text_that_passes_through(costs):
    plan = plan_for(costs, 24_000)
    simulation, document = Simulation(plan._replace(state_slots=min(plan.state_slots, 40))), words(4096, 0)
    simulation.ask(document + words(300, 1), 40)
    simulation.ask(words(16_000, 2))
    assert simulation.ask(document + words(30, 3)).cached_tokens == len(document)


@pytest.mark.parametrize("length", [16, 31, 47, 63, 100, 127, 255, 1000, 2047])
@pytest.mark.parametrize("question", [5, 700])
def test_a_second_question_repeats_little_of_a_document_and_a_third_none(length, question):
    simulation, document = Simulation(plan_for(RECURRENT, 4096)), words(length, 0)
    _, second, third = (simulation.ask(document + words(question, seed), 20) for seed in (1, 2, 3))
    assert length - second.cached_tokens <= min(127, length / 2)
    assert length - third.cached_tokens < BLOCK_TOKENS


@pytest.mark.parametrize("costs", [GEMMA, RECURRENT])
@pytest.mark.parametrize("guesses", [0, 6])
def test_the_next_turn_computes_only_what_is_new(costs, guesses):
    simulation = Simulation(plan_for(costs, 8192), guesses=guesses)
    first = simulation.ask(words(1203, 0), 600)
    # A snapshot for each 128 tokens, and not for each block.
    assert simulation.manager.usage().state_slots.held < len(first.tokens) / 128 + 16
    assert simulation.ask(first.tokens + words(20, 1)).cached_tokens == 1792
    # Some templates drop the answer's thought, with the prompt's last tokens.
    assert simulation.ask(first.tokens[:1195] + words(90, 2)).cached_tokens == 1184


@pytest.mark.parametrize("costs", [GEMMA, RECURRENT])
def test_questions_that_arrive_together_compute_their_document_once(costs):
    simulation, document = Simulation(plan_for(costs, 2**15)), words(2000, 0)
    questions = [words(4000, 1)] + [words(40, seed) for seed in range(2, 7)]
    for question in questions:
        simulation.submit(document + question)
    simulation.drain()
    assert simulation.seen["computed"] == len(document) + sum(map(len, questions))


def test_a_crowd_leaves_room_for_the_snapshot_that_it_shares():
    simulation, document = Simulation(plan_for(RECURRENT, 4096)._replace(state_slots=12)), words(640, 0)
    crowd = [simulation.submit(document + words(40, seed), 20 + seed % 7) for seed in range(1, 40)]
    simulation.drain()
    assert [sequence.cached_tokens for sequence in crowd] == [0] + [640] * 38


def test_a_crowd_that_is_preempted_keeps_the_window_that_it_shares():
    plan = plan_for(CacheCosts(1, 5, 256, 0), 8000, span_tokens=64)
    simulation, document = Simulation(plan._replace(window_blocks=100)), words(600, 0)
    for seed in range(1, 25):
        simulation.submit(document + words(80, seed), 80 + seed % 7)
    hits = []
    simulation.reporter.admitted = lambda sequence, prefix, prefix_caching: hits.append(prefix.cached_tokens)
    simulation.drain()
    assert simulation.scheduler.preemptions > 0
    assert min(hits[1:]) == 592
