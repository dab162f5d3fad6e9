import pexpect
import tiny


def test_a_session_keeps_its_conversation_across_adapters_until_reset(run, engine, adapters):
    script = ["One", f"/load other={adapters['wide']}", "Two", "/reset", "/adapter base", "Three", "/quit", "Four"]
    result = run("chat", "--adapter", adapters["plain"], "--max-tokens", 6, stdin="\n".join(script))
    first = engine.chat("One", adapter="plain", max_tokens=6).text
    turns = [("user", "One"), ("assistant", first), ("user", "Two")]
    second = engine.chat([{"role": role, "content": text} for role, text in turns], adapter="wide", max_tokens=6).text
    assert (result.code, result.out) == (0, f"{first}\n{second}\n{engine.chat('Three', max_tokens=6).text}\n")


def test_mistakes_leave_the_session_running(run, engine, adapters):
    script = ["/adapter plian", "/load ./typo", "/load", "/rest", "x" * 2000, "/help", "/adapter", "Hello"]
    result = run("chat", "--adapter", adapters["plain"], "--max-tokens", 4, stdin="\n".join(script))
    for message in ("mean 'plain'", "does not exist", "Say what to load", "mean '/reset'", "context", "* plain"):
        assert message in result.err
    assert result.out == engine.chat("Hello", adapter="plain", max_tokens=4).text + "\n"


def test_ctrl_c_stops_the_answer_and_not_the_program(tmp_path):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=100_000)
    letter = tiny.make_tokenizer().convert_tokens_to_ids("Z")
    flags = ["--model", str(model), "--max-tokens", "90000", "--logit-bias", f'{{"{letter}": 100}}']
    with pexpect.spawn(tiny.COMMAND, ["chat", *flags], cwd=tmp_path, timeout=120, encoding="utf-8") as child:
        for _ in range(2):
            child.expect("base> ")
            child.sendline("Hello")
            child.expect("ZZZZZ")
            child.sendintr()
            child.expect("Stopped")
        child.expect("base> ")
        child.sendeof()
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0
