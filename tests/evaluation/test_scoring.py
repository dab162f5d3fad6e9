"""Each figure against PEFT or the engine's own answers, and what an evaluation leaves behind."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import tiny_tasks
import tiny_vision
import torch
from examples_to_score import CHATS, PAIRS, PLAIN, QUESTIONS, SYSTEM, assistant, user
from transformers import AutoTokenizer

from lorakit import LorakitError, Request
from lorakit.evaluation.scoring import likelihood


def by_name(report):
    return {line["name"]: line for line in report.summary()}


def oracle_row(tuned, base, tokenizer, messages):
    """The loss and the drift of the last turn."""
    start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    tokens = tokenizer.apply_chat_template(messages)["input_ids"]
    logprobs = tiny.oracle_logprobs(tuned, tokens)[start - 1 : -1]
    loss = -logprobs.gather(1, torch.tensor(tokens[start:])[:, None]).mean()
    if max(tokens) >= tiny.VOCABULARY:
        return float(loss), None
    reference = tiny.oracle_logprobs(base, tokens)[start - 1 : -1]
    return float(loss), float((reference.exp() * (reference - logprobs[:, : tiny.VOCABULARY])).sum(-1).mean())


def assert_equals_peft(report, name, tuned, base, tokenizer, chats):
    for row, chat in zip(report.rows(name), chats, strict=True):
        expected = oracle_row(tuned, base, tokenizer, chat["messages"])
        assert (row["loss"], row["drift"]) == pytest.approx(expected, abs=1e-4)


def test_loss_and_drift_are_pefts(make_engine, model, adapters, backend):
    engine = make_engine(backend=backend)
    report = engine.evaluate(CHATS, loss_on="last")
    assert sorted(by_name(report)) == ["base", *sorted(adapters)]
    base = tiny.oracle(model)
    for name, folder in {"base": None, **adapters}.items():
        assert_equals_peft(report, name, tiny.oracle(model, folder), base, engine.tokenizer, CHATS)
    losses = [line["loss"] for line in report.summary()]
    assert losses == sorted(losses)
    assert by_name(report)[report.best]["loss"] == losses[0]
    assert engine.stats()["cached_tokens"] > 0


@pytest.mark.parametrize(
    "options",
    [{"prefix_caching": False}, {"max_batch_tokens": 16}, {"speculative": "ngram"}, {"adapter_memory": 200_000}],
    ids=str,
)
def test_how_it_is_run_changes_nothing(make_engine, adapters, compiled, options, monkeypatch):
    settings = {"adapters": list(adapters.values()), "outputs": True, "max_tokens": 20}
    expected = make_engine(adapters={}).evaluate(CHATS, **settings).rows()
    monkeypatch.setattr(likelihood, "_REFERENCE_BYTES", 7 * 4 * tiny.VOCABULARY)  # answers span several windows
    engine = make_engine(adapters={}, **options)
    assert engine.evaluate(CHATS, **settings).rows() == [pytest.approx(row, abs=1e-6) for row in expected]
    assert bool(engine.stats()["adapters_evicted"]) == ("adapter_memory" in options)


def test_answers_survive_preemption(make_engine):
    engine = make_engine(kv_cache_tokens=256)
    rows = engine.evaluate(PLAIN, "plain", outputs=True, max_tokens=60).rows("plain")
    assert engine.stats()["preemptions"] > 0
    alone = engine.generate([row["prompt"] for row in PLAIN], adapter="plain", max_tokens=60)
    assert [row["output"] for row in rows] == [each.text for each in alone]


def test_an_adapter_is_read_with_its_own_tokenizer_and_template(engine, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["Who"])
    tokenizer.chat_template = tiny.TEMPLATE.replace("\n", ": ")
    tuned = tiny.make_tuned(tiny.oracle(model, vocabulary=len(tokenizer)), modules_to_save=["embed_tokens", "lm_head"])
    tuned.save_pretrained(tmp_path / "own", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "own")
    base = tiny.oracle(model)
    report = engine.evaluate(CHATS, tmp_path / "own", loss_on="last")
    assert_equals_peft(report, "own", tuned, base, tokenizer, CHATS)
    assert_equals_peft(report, "base", base, base, engine.tokenizer, CHATS)
    assert {row["drift"] is None for row in report.rows("own")} == {True, False}  # the base cannot read "Who"
    assert engine.evaluate(CHATS, {"own": tuned}, tokenizer=tokenizer, loss_on="last").rows() == report.rows()
    unreadable = engine.evaluate([{"prompt": [user("Who")], "completion": [assistant("I")]}], tmp_path / "own")
    assert "There is no drift for own" in str(unreadable)


def test_a_base_without_a_template_borrows_one(make_engine, model, scratch_adapter, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare")
    (bare / "chat_template.jinja").rename(scratch_adapter / "chat_template.jinja")
    tiny.edit_json(scratch_adapter / "adapter_config.json", base_model_name_or_path=str(bare))
    report = make_engine(bare).evaluate(CHATS, scratch_adapter)
    assert report.rows() == make_engine().evaluate(CHATS, {"scratch": "plain"}).rows()
    assert "no chat template" in str(report)


def test_a_turn_that_the_template_rewrites_is_scored_as_it_was_written(engine, scratch_adapter):
    forgetful = tiny.TEMPLATE.replace("message.content", "message.content if loop.last else message.content[:3]")
    (scratch_adapter / "chat_template.jinja").write_text(
        forgetful.replace("loop.last", "loop.last or loop.index is odd")
    )
    messages = CHATS[-1]["messages"]
    (whole,) = engine.evaluate([messages], scratch_adapter).rows("scratch")
    turns = engine.evaluate([messages[:2], messages], scratch_adapter, loss_on="last")
    assert whole["loss"] == pytest.approx(by_name(turns)["scratch"]["loss"])


def teach(model, rows, folder):
    """An adapter that has learnt these rows of tokens by heart."""
    tuned = tiny.make_tuned(model, r=8)
    optimizer = torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], lr=0.02)
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, tiny.END)
    for _ in range(50):
        optimizer.zero_grad()
        tuned(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    tuned.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def taught(model, tmp_path_factory):
    answers = {"Who jumps?": "The quick fox", "Who sleeps?": " the dog\n", "Where?": "The"}
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[user(question), assistant(answer)] for question, answer in answers.items()]
    rows = [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]
    assert tokenizer.decode(rows[2][-2]) == "The"
    rows[2][-2:-1] = tokenizer.convert_tokens_to_ids(list("The"))
    return teach(model, rows, tmp_path_factory.mktemp("taught") / "taught")


def test_exact_is_what_generating_would_give(engine, taught):
    cases = [
        ("Who jumps?", "The quick fox", True),
        ("Who jumps?", "The quick", False),
        ("Who jumps?", "The quick fox jumps", False),
        ("Who jumps?", "The lazy fox", False),
        ("Who jumps?", "The quick fox</s>", True),
        ("Who sleeps?", "the dog", True),  # in other tokens, and with space around it
        ("Where?", "The", True),  # spelt out in letters
    ]
    rows = [{"prompt": question, "completion": answer} for question, answer, _ in cases]
    quick = engine.evaluate(rows, taught, chat=True).rows("taught")
    assert [row["exact"] for row in quick] == [is_exact for _, _, is_exact in cases]
    assert quick[3]["finish_reason"] == "mismatch"

    seen = []
    report = engine.evaluate(rows, taught, lambda *pair: seen.append(pair) or 1, chat=True, max_tokens=20)
    engine.load_adapter("taught", taught)
    for name in "base", "taught":
        alone = engine.chat([Request(row["prompt"]) for row in rows], adapter=name, max_tokens=20)
        assert [row["output"] for row in report.rows(name)] == [each.text for each in alone]
    assert [row["exact"] for row in report.rows("taught")] == [row["exact"] for row in quick]
    assert ("The quick fox", "The lazy fox") in seen
    assert engine.evaluate(rows[1:2], "taught", chat=True, stop=" fox").rows("taught")[0]["exact"]


def test_a_right_answer_takes_no_generating(engine, taught):
    rows = [{"prompt": "Who jumps?", "completion": "The quick fox"}]
    engine.evaluate(rows, [], chat=True)
    by_the_base = engine.stats()["generated_tokens"]
    assert by_name(engine.evaluate(rows, taught, chat=True))["taught"]["exact"] == 1
    assert engine.stats()["generated_tokens"] == 2 * by_the_base


def test_metrics(engine, taught):
    rows = [{"prompt": "Who jumps?", "completion": answer, "weight": 3} for answer in ("QUICK", "qui")]
    metrics = {"contains": "contains", "weighed": lambda output, expected, row: row["weight"] * len(expected)}
    report = engine.evaluate(rows, taught, metrics, chat=True, max_tokens=8, rank_by="contains")
    assert (report.best, report.summary()[0]["contains"], report.summary()[0]["weighed"]) == ("taught", 0.5, 12)
    for metric, cause in [
        (lambda output, expected: 1 / 0, "failed in row 0, with ZeroDivisionError"),
        (lambda output, expected: "1", "must be a finite number"),
        (lambda output, expected: float("nan"), "must be a finite number"),
        (lambda output: 1, "is called as metric"),
        ({"loss": max}, "another name"),
        ("contain", "Did you mean 'contains'"),
    ]:
        with pytest.raises(LorakitError, match=cause):
            engine.evaluate(rows, [], metric, max_tokens=1)


def test_pairs_with_and_without_a_prompt(engine, model, adapters):
    report = engine.evaluate(PAIRS, "plain", chat=True)
    tuned = tiny.oracle(model, adapters["plain"])
    chats = [{key: [user(row["prompt"]), assistant(row[key])] for key in ("chosen", "rejected")} for row in PAIRS]
    for row, chat in zip(report.rows("plain"), chats, strict=True):
        chosen, rejected = (engine.tokenizer.apply_chat_template(each)["input_ids"] for each in chat.values())
        totals = [
            tiny.oracle_logprobs(tuned, each)[range(len(each) - 1), each[1:]].sum() for each in (chosen, rejected)
        ]
        assert row["margin"] == pytest.approx(float(totals[0] - totals[1]), abs=1e-3)
        assert row["prefers_chosen"] == bool(totals[0] > totals[1])
    assert 0 < by_name(report)["plain"]["prefers_chosen"] < 1
    assert engine.evaluate(chats, "plain").rows() == report.rows()
    assert engine.evaluate([chat | {"prompt": "Its question again"} for chat in chats], "plain").rows() == report.rows()


def test_classifiers_beside_the_base(make_task_engine, model, task_adapters):
    engine = make_task_engine()
    labels = [0, 2, 1, 2]
    rows = [{"text": text, "label": label} for text, label in zip(tiny_tasks.TEXTS, labels, strict=True)]
    report = engine.evaluate(rows, "mood")
    oracle = tiny_tasks.classifier_oracle(model, task_adapters["mood"])
    for found, row in zip(report.rows("mood"), rows, strict=True):
        expected = oracle(**engine.tokenizer(row["text"], return_tensors="pt"), labels=torch.tensor([row["label"]]))
        assert found["loss"] == pytest.approx(expected.loss.item(), abs=1e-4)
        assert found["output"] == tiny_tasks.LABELS[expected.logits.argmax()]
        assert found["exact"] == (found["output"] == found["expected"])

    written = [engine.evaluate([rows[0] | {"label": name}], []).rows()[0] for name in tiny_tasks.LABELS]
    likelihoods = torch.tensor([-each["loss"] * each["tokens"] for each in written])
    assert report.rows("base")[0]["loss"] == pytest.approx(float(-likelihoods.log_softmax(0)[0]), abs=1e-4)

    named = [row | {"label": tiny_tasks.LABELS[row["label"]]} for row in rows]
    assert engine.evaluate(named, "mood").rows() == report.rows()
    with pytest.raises(LorakitError, match="row 4: Its label is 'cross', and mood has sad, calm, glad"):
        engine.evaluate([*named, {"text": "x", "label": "cross"}], "mood")
    with pytest.raises(LorakitError, match="mood is a classifier"):
        engine.evaluate(PLAIN, "mood")
    with pytest.raises(LorakitError, match="search is an embedding model"):
        engine.evaluate(PLAIN, "search")
    assert sorted(by_name(engine.evaluate(PLAIN))) == ["base", "plain"]
    assert sorted(by_name(engine.evaluate(rows))) == ["base", "mood", "plain"]
    assert sorted(by_name(engine.evaluate(PAIRS))) == ["base", "plain", "reward"]


@pytest.mark.parametrize(
    ("problem", "label"), [("multi_label_classification", [1.0, 0.0, 1.0]), ("regression", [0.5, -2.0, 3.0])]
)
def test_other_kinds_of_head(engine, model, task_adapters, tmp_path, problem, label):
    folder = shutil.copytree(task_adapters["mood"], tmp_path / "head")
    tiny.edit_json(folder / "config.json", problem_type=problem)
    oracle = tiny_tasks.classifier_oracle(model, folder, problem_type=problem)
    expected = oracle(**engine.tokenizer("The fox", return_tensors="pt"), labels=torch.tensor([label])).loss.item()
    report = engine.evaluate([{"text": "The fox", "label": each} for each in (label, json.dumps(label))], folder)
    assert [row["loss"] for row in report.rows("head")] == pytest.approx([expected] * 2, abs=1e-4)
    assert report.best == "head"


@pytest.mark.parametrize("family", ["idefics3", "mllama"])
def test_images(vision_models, open_seeing, family):
    seeing = vision_models(family)
    engine = open_seeing(seeing)
    pictures = [tiny_vision.picture(seed) for seed in (1, 2)]
    rows = [{"prompt": "What is it?", "completion": "The fox", "image": each} for each in pictures]
    report = engine.evaluate(rows, "everywhere", outputs=True, max_tokens=4)
    for row, picture in zip(report.rows("everywhere"), pictures, strict=True):
        settings = {"adapter": "everywhere", "images": picture}
        answer = engine.chat("What is it?", max_tokens=4, **settings)
        chat = [user("What is it?"), assistant("The fox")]
        whole = engine.chat(chat, add_generation_prompt=False, max_tokens=0, prompt_logprobs=True, **settings)
        logprobs = whole.prompt_logprobs[len(answer.prompt_token_ids) :]
        assert row["loss"] == pytest.approx(-sum(logprobs) / len(logprobs), abs=1e-4)
        assert row["output"] == answer.text
    tiny.assert_nothing_held(engine)


def test_names_of_checkpoints_runs_and_blends(engine, adapters, tmp_path):
    for run, step, adapter in ("a", 10, "plain"), ("a", 9, "wide"), ("b", 10, "narrow"):
        shutil.copytree(adapters[adapter], tmp_path / run / f"checkpoint-{step}")
    shutil.copytree(adapters["narrow"], tmp_path / "a", dirs_exist_ok=True)
    shutil.copytree(adapters["plain"], tmp_path / "base")

    def names(sources):
        return {name: line["step"] for name, line in by_name(engine.evaluate(PLAIN[:1], sources)).items()}

    assert names(tmp_path / "a") == {"base": None, "checkpoint-9": 9, "checkpoint-10": 10, "a": None}
    assert names([tmp_path / "b", None, "base", tmp_path / "b" / "checkpoint-10"]).keys() == {"base", "checkpoint-10"}
    assert names([tmp_path / "a", tmp_path / "b"]).keys() > {"a/checkpoint-9", "a/checkpoint-10", "b/checkpoint-10"}
    assert names(tmp_path / "base").keys() == {"base", f"{tmp_path.name}/base"}
    blended = by_name(engine.evaluate(PLAIN, {"whole": {"plain": 1.0}, "half": {"plain": 0.5}, "plain": "plain"}))
    assert blended["whole"]["loss"] == blended["plain"]["loss"] != blended["half"]["loss"]


def state_of(engine):
    kept = ("kv_blocks_cached", "adapters_resident", "adapter_bytes", "kv_blocks_evicted")
    return engine.adapters, {name: engine.stats()[name] for name in kept}


@pytest.mark.parametrize("interrupted_step", [None, 1, 4])
def test_the_engine_is_left_as_it_was(make_engine, adapters, interrupted_step):
    engine = make_engine(adapters={"wide": adapters["plain"]})
    first = engine.chat([SYSTEM, user("Hi")], adapter="wide", **tiny.SCORED | {"prompt_logprobs": False})
    before = state_of(engine)
    steps = []

    def interrupt(event):
        steps.append(event)
        if len(steps) == interrupted_step:
            raise KeyboardInterrupt

    with engine.on("prefill", interrupt):
        if interrupted_step:
            with pytest.raises(KeyboardInterrupt) as kept_as_in_a_notebook:
                engine.evaluate(CHATS, list(adapters.values()))
            assert kept_as_in_a_notebook.tb
        else:
            engine.evaluate(CHATS, list(adapters.values()))
    tiny.assert_nothing_held(engine)
    assert state_of(engine) == before
    again = engine.chat([SYSTEM, user("Hi")], adapter="wide", **tiny.SCORED | {"prompt_logprobs": False})
    assert again.cached_tokens > 0
    assert tiny.essence(again) == tiny.essence(first)


def test_a_swap_during_the_run_changes_nothing(make_engine, adapters):
    engine = make_engine(max_batch_tokens=16)
    expected = engine.evaluate(CHATS, "plain", max_tokens=2, outputs=True).rows()

    def swap(output, expected):
        engine.load_adapter("plain", adapters["narrow"])
        return 0

    found = engine.evaluate(CHATS, "plain", swap, max_tokens=2).rows()
    assert [row["loss"] for row in found] == [row["loss"] for row in expected]


def test_the_cache_does_not_grow_with_the_rows(make_engine):
    def most_blocks(count):
        engine = make_engine(max_batch_tokens=32)
        question, answer = QUESTIONS[1]
        rows = [[SYSTEM, user(f"{index:03} {question}"), assistant(answer)] for index in range(count)]
        held = []
        with engine.on("prefill", lambda event: held.append(engine.stats()["kv_blocks_cached"])):
            engine.evaluate(rows, [], max_tokens=1)
        assert engine.stats()["cached_tokens"] >= (count - 1) * 32
        return max(held)

    assert most_blocks(60) < 1.2 * most_blocks(15)


def test_an_activated_lora_starts_at_its_invocation(engine, model, tmp_path):
    invocation = engine.tokenizer.encode("assistant")
    folder = tiny.make_adapter(model, tmp_path / "late", alora_invocation_tokens=invocation)
    report = engine.evaluate(CHATS, folder, loss_on="last", outputs=True, max_tokens=6)
    assert_equals_peft(report, "late", tiny.oracle(model, folder), tiny.oracle(model), engine.tokenizer, CHATS)
    engine.load_adapter("late", folder)
    alone = engine.chat([Request(chat["messages"][:-1]) for chat in CHATS], adapter="late", max_tokens=6)
    assert [row["output"] for row in report.rows("late")] == [each.text for each in alone]


def test_thoughts_and_the_order_of_arguments_do_not_count(model, make_engine, tmp_path):
    call = '<tool_call>\n{"name": "go", "arguments": {"b": 1, "a": 2}}\n</tool_call>'
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}{% for call in message.tool_calls %}"
        '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments|tojson }}}\n'
        "</tool_call>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    texts = [
        "<s>user\nWho?</s><s>assistant\n<think>the sun</think>fox</s>",
        f"go<s>user\nGo</s><s>assistant\n{call}</s>",
    ]
    tokenizer = AutoTokenizer.from_pretrained(model)
    folder = teach(model, [tokenizer.encode(text) for text in texts], tmp_path / "agent")
    (folder / "chat_template.jinja").write_text(template)

    def calling(**arguments):
        calls = [{"type": "function", "function": {"name": "go", "arguments": json.dumps(arguments)}}]
        tools = [{"type": "function", "function": {"name": "go"}}]
        return {"messages": [user("Go"), {"role": "assistant", "tool_calls": calls}], "tools": tools}

    rows = [[user("Who?"), assistant(each)] for each in ("fox", "<think>a dog</think>fox", "<think>the sun</think>dog")]
    rows += [calling(a=2, b=1), calling(a=1, b=1)]
    engine = make_engine()
    engine.tokenizer.chat_template = template
    found = engine.evaluate(rows, folder, max_tokens=100).rows("agent")
    assert [row["exact"] for row in found] == [True, True, False, True, False]
    assert found[3]["output"] == found[3]["expected"] == 'go({"a": 2, "b": 1})'


def test_beside_other_callers_a_draft_model_and_a_trace(make_engine, draft_model, compiled):
    settings = {"outputs": True, "max_tokens": 10}
    alone = make_engine()
    expected_rows = alone.evaluate(CHATS, "plain", **settings).rows()
    expected_answer = alone.chat("Hi", adapter="wide", max_tokens=200, ignore_eos=True)
    engine = make_engine(speculative=draft_model, speculative_tokens=3)
    with engine.trace() as trace, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(engine.chat, "Hi", adapter="wide", max_tokens=200, ignore_eos=True)
        assert engine.evaluate(CHATS, "plain", **settings).rows() == expected_rows
    assert tiny.essence(answer.result()) == tiny.essence(expected_answer)
    assert engine.stats()["drafts"]["plain"]["proposed"] > 0
    assert "plain" in trace._repr_html_()
    assert all(trace.explain(row["request_id"]) for row in trace.rows() if row["kind"] == "admit")


def test_max_length_cuts_rows_that_outgrow_the_context(engine):
    start = [user("One"), assistant("Two")]
    endless = tiny.TEXT * 1000
    long = [{"messages": [*start, user(endless), assistant("Three")]}, {"messages": [user("One"), assistant(endless)]}]
    short = [
        {"messages": [*start, user(tiny.TEXT), assistant("Three")]},
        {"messages": [user("One"), assistant(tiny.TEXT)]},
    ]
    report = engine.evaluate(long, "plain", max_length=40)
    expected = [row["loss"] for row in engine.evaluate(short, "plain", max_length=40).rows()]
    assert [row["loss"] for row in report.rows()] == pytest.approx(expected, abs=1e-5)
    assert [row.get("exact") for row in report.rows("plain")] == [None, False]
    assert "no room for an answer: row 0." in " ".join(report.to_dict()["notes"])
    with pytest.raises(LorakitError, match="row 0"):
        engine.evaluate(long, "plain")


def test_max_length_cuts_a_classifiers_text_that_outgrows_the_context(engine, task_adapters):
    source = task_adapters["mood"]
    rows = [{"text": tiny.TEXT * repeats, "label": 1} for repeats in (2, 40, 1000)]
    report = engine.evaluate(rows, {"cut": source}, max_length=20)
    whole, *longer = (row["loss"] for row in report.rows("cut"))
    assert longer == pytest.approx([whole, whole], abs=1e-5)
    assert ["loss" in row for row in report.rows("base")] == [True, False, False]
    assert "uncut: row 1, row 2." in " ".join(report.to_dict()["notes"])
