"""The log of adapter changes, and engines that follow it. None of it needs Ray."""

import asyncio
import shutil
from contextlib import ExitStack, closing

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from lorakit.base.errors import AdapterError, UnknownAdapterError
from lorakit.replicas.changes import Behind, Change, ChangeLog, ChangeSet
from lorakit.replicas.follower import Follower
from lorakit.server.options import ServerOptions
from lorakit.server.service.protocol import Job


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, b"1", b"2"]), st.integers(0, 20))))
def test_a_copy_ends_equal_whatever_old_updates_it_gets(steps):
    record, copy, sent = ChangeLog(), ChangeLog(), []
    for name, digest, pick in steps:
        record.add(Change(record.revision + 1, name, digest))
        sent.append(record.since(pick % (record.revision + 1)))
        copy.merge(sent[pick % len(sent)])
    if isinstance(behind := copy.merge(record.since()), Behind):
        copy.merge(record.since(behind.revision))
    assert (copy.revision, list(copy.latest.items())) == (record.revision, list(record.latest.items()))


@pytest.fixture
def follower(make_engine, adapters, tmp_path):
    options = ServerOptions(allow_folder=(adapters["plain"].parent, tmp_path))
    with ExitStack() as stack:
        yield lambda **given: stack.enter_context(
            closing(Follower(make_engine(**{"adapters": {}} | given)._core, options))
        )


async def commit(leader, leading):
    change = await leading
    await leader.follow(ChangeSet(change.revision - 1, (change,)))


async def answer(service, model):
    run = await service.submit(Job(prompts=["Hello"], model=model, settings={"max_tokens": 3, "logprobs": True}))
    return [piece.delta.completion.logprobs async for piece in run]


def test_a_late_replica_serves_what_the_first_does(follower, adapters):
    async def scenario():
        start = {"adapters": {"gone": adapters["wide"], "kept": adapters["wide"]}}
        first, late = (follower(adapter_dir=adapters["plain"].parent, **start) for _ in range(2))
        await first.follow(await first.starting_adapters())
        await commit(first, first.lead_load("org/new", str(adapters["plain"]), False))
        await commit(first, first.lead_load("org/new", str(adapters["narrow"]), True))
        await commit(first, first.lead_load("org/new", None, True))
        await commit(first, first.lead_load("plain", str(adapters["wide"]), False))
        await commit(first, first.lead_unload("gone"))

        assert await late.follow(first.change_log.since()) == Behind(0)
        assert await late.follow(first.change_log.since(0)) is None
        assert await late.adapters() == await first.adapters() == ["kept", "narrow", "org/new", "plain", "wide"]
        with pytest.raises(AdapterError, match="already been loaded"):
            await late.lead_load("org/new", str(adapters["wide"]), False)
        for model in (str(adapters["plain"]), {"org/new": 0.5, "kept": 1.0}, "org/new", "plain"):
            assert await answer(late, model) == await answer(first, model)
        assert await answer(late, "org/new") == await answer(late, "narrow") != await answer(late, "plain")
        with pytest.raises(UnknownAdapterError):
            await answer(late, "gone")

    asyncio.run(scenario())


@pytest.mark.parametrize("from_start", [False, True])
def test_files_that_changed_unannounced_are_refused_until_loaded_again(follower, adapters, scratch_adapter, from_start):
    async def scenario():
        start = {"adapters": {"mine": scratch_adapter}} if from_start else {}
        first = follower(**start)
        await first.follow(await first.starting_adapters())
        if not from_start:
            await commit(first, first.lead_load("mine", str(scratch_adapter), False))
        old = await answer(first, "mine")
        shutil.copytree(adapters["wide"], scratch_adapter, dirs_exist_ok=True)
        late = follower(**start)
        await late.follow(first.change_log.since(0))
        for _ in range(2):
            with pytest.raises(AdapterError, match="have changed since"):
                await answer(late, "mine")
        await commit(late, late.lead_load("mine", None, True))
        await first.follow(late.change_log.since(0))
        assert await answer(first, "mine") == await answer(late, "mine") != old

    asyncio.run(scenario())


def test_an_adapter_of_the_folder_is_read_again_everywhere(follower, adapters, scratch_adapter):
    async def scenario():
        first, second = (follower(adapter_dir=scratch_adapter.parent) for _ in range(2))
        old = await answer(first, "scratch")
        assert await answer(second, "scratch") == old
        shutil.copytree(adapters["wide"], scratch_adapter, dirs_exist_ok=True)
        await commit(first, first.lead_load("scratch", None, True))
        await second.follow(first.change_log.since(0))
        assert await answer(second, "scratch") == await answer(first, "scratch") != old

    asyncio.run(scenario())


def test_a_failed_change_is_not_recorded_and_an_unread_adapter_can_be_unloaded(follower, adapters):
    async def scenario():
        first, late = follower(), follower()
        await commit(first, first.lead_load("mine", str(adapters["plain"]), False))
        with pytest.raises(AdapterError, match="not in the server's adapter folders"):
            await first.lead_load("mine", "/nowhere", True)
        with pytest.raises(UnknownAdapterError):
            await first.lead_unload("other")
        assert first.change_log.revision == 1
        await late.follow(first.change_log.since(0))
        assert await late.lead_unload("mine") == Change(2, "mine")
        assert await late.adapters() == []

    asyncio.run(scenario())


def test_a_new_template_on_the_same_weights_reaches_every_replica(follower, scratch_adapter):
    async def prompt_of(service):
        job = Job(prompts=[[{"role": "user", "content": "Hi"}]], model="mine", settings={"max_tokens": 1}, chat=True)
        return [piece.delta.completion.prompt_token_ids async for piece in await service.submit(job)]

    async def scenario():
        first, second = (follower(adapters={"mine": scratch_adapter}) for _ in range(2))
        await first.follow(await first.starting_adapters())
        await second.follow(await first.history())
        old = await prompt_of(second)
        (scratch_adapter / "chat_template.jinja").write_text("Say {{ messages[0].content }}")
        await commit(first, first.lead_load("mine", None, True))
        await second.follow(await first.history())
        assert await prompt_of(second) == await prompt_of(first) != old

    asyncio.run(scenario())


@pytest.mark.parametrize("from_start", [False, True])
@pytest.mark.parametrize("changed", ["chat_template.jinja", "generation_config.json", "tokenizer"])
def test_a_late_replica_refuses_the_same_weights_with_other_text_files(follower, scratch_adapter, changed, from_start):
    async def scenario():
        start = {"adapters": {"mine": scratch_adapter}} if from_start else {}
        first = follower(**start)
        await first.follow(await first.starting_adapters())
        if not from_start:
            await commit(first, first.lead_load("mine", str(scratch_adapter), False))
        if changed == "tokenizer":
            tokenizer = tiny.make_tokenizer()
            tokenizer.eos_token = "Z"
            tokenizer.save_pretrained(scratch_adapter)
        else:
            (scratch_adapter / changed).write_text('{"eos_token_id": 7}')
        late = follower(**start)
        await late.follow(await first.history())
        with pytest.raises(AdapterError, match="have changed since"):
            await answer(late, "mine")

    asyncio.run(scenario())


def test_a_late_replica_refuses_a_newer_upload_of_an_adapter_from_the_hub(follower, adapters, monkeypatch):
    def started_with(folder):
        files = {path.name: path for path in folder.iterdir()}
        monkeypatch.setattr("lorakit.base.hub.Repository._download", lambda repository, name: files.get(name))
        return follower(adapters={"mine": "team/mine"})

    async def scenario():
        first, alike, late = (started_with(adapters[name]) for name in ("plain", "plain", "wide"))
        for each in (first, alike, late):
            await each.follow(await first.starting_adapters())
        assert await answer(alike, "mine") == await answer(first, "mine")
        with pytest.raises(AdapterError, match="have changed since"):
            await answer(late, "mine")

    asyncio.run(scenario())


def test_a_new_gateway_hears_of_the_change_that_the_last_did_not_live_to_record(follower, adapters):
    async def scenario():
        first, second = follower(), follower()
        await commit(first, first.lead_load("mine", str(adapters["plain"]), False))
        await first.lead_load("mine", str(adapters["wide"]), True)
        await second.follow(await first.history())
        assert await answer(second, "mine") == await answer(first, "mine")

    asyncio.run(scenario())


def test_a_change_that_was_never_recorded_hides_no_later_one(follower, adapters):
    async def scenario():
        first, second = follower(), follower()
        await first.lead_load("mine", str(adapters["plain"]), False)
        await commit(second, second.lead_load("mine", str(adapters["wide"]), False))
        await first.follow(await second.history())
        assert await answer(first, "mine") == await answer(second, "mine")

    asyncio.run(scenario())
