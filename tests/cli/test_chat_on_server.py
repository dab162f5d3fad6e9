"""What the REPL does through a server's admin routes."""

import shutil

import tiny


def test_load_reload_unload_and_why(run, make_engine, adapters, scratch_adapter, monkeypatch):
    engine = make_engine(adapters=None)
    url = engine.serve(port=0, api_key="user", admin_key="boss", allow_folder=scratch_adapter.parent).url

    def script():
        yield from (tiny.TEXT, "/load mine=scratch", "/retry", "/why")
        shutil.copytree(adapters["wide"], scratch_adapter, dirs_exist_ok=True)
        yield from ("/reload", "/retry", "/unload", "/quit")

    monkeypatch.setattr("lorakit.cli.repl.loop._piped_line", script().__next__)
    result = run("chat", "--url", url, "--api-key", "user", "--admin-key", "boss", "--max-tokens", 4)
    alone = make_engine()
    answers = [alone.chat(tiny.TEXT, adapter=name, max_tokens=4).text for name in (None, "plain", "wide")]
    assert result.out == "".join(f"{answer}\n" for answer in answers)
    assert ("another adapter" in result.err, "Error" in result.err, engine.adapters) == (True, False, [])


def test_without_the_admin_key_a_chat_goes_on_and_says_what_it_needs(run, engine, monkeypatch):
    url = engine.serve(port=0, api_key="user", admin_key="boss").url
    assert "--api-key" in run("chat", "--url", url).err
    monkeypatch.setenv("LORAKIT_API_KEY", "user")
    result = run("chat", "--url", url, "--max-tokens", 2, stdin="/unload plain\nOne\n/why")
    assert (result.err.count("--admin-key"), "prompt tokens cached.\nThe server tells" in result.err) == (2, True)
