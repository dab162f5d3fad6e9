import pytest
import tiny


def test_merge_writes_a_model_that_runs_and_tells_of_rounding(run, make_engine, model, adapters, tmp_path):
    exact = run("adapters", "merge", adapters["plain"], "exact")
    assert (exact.code, "Rounding" in exact.err) == (0, False)
    tiny.assert_equals_peft(make_engine(tmp_path / "exact").generate("Hi", **tiny.SCORED), model, adapters["plain"])
    faint = tiny.make_adapter(model, tmp_path / "faint", lora_alpha=0.1)
    assert "--dtype float32 avoids them" in run("adapters", "merge", faint, "narrow", "--dtype", "bfloat16").err
    assert "not a .gguf file" in run("adapters", "merge", faint, "out.gguf").err


@pytest.mark.parametrize(
    ("name", "quote"),
    [("out.GGUF", ""), ("my #1 [é].gguf", '"'), ('a" b.gguf', '"""')],
    ids=["plain", "space", "quote"],
)
def test_convert_prints_a_modelfile(run, model, adapters, tmp_path, name, quote):
    result = run("adapters", "convert", adapters["plain"], name)
    assert result.out == f"FROM {model}\nADAPTER {quote}{tmp_path / name}{quote}\n"
    written = (tmp_path / name).read_bytes()
    assert written.startswith(b"GGUF")
    assert "already exists" in run("adapters", "convert", adapters["wide"], name).err
    assert (tmp_path / name).read_bytes() == written


def test_a_name_cannot_add_a_line_to_the_modelfile(run, adapters, tmp_path):
    assert "unprintable" in run("adapters", "convert", adapters["plain"], "a\nSYSTEM b.gguf").err
    assert "are for GGUF" in run("adapters", "convert", adapters["plain"], "out", "--dtype", "float16").err
    assert list(tmp_path.iterdir()) == []
    result = run("adapters", "convert", adapters["plain"], "a.gguf", "--ollama-base", "smollm2:135m")
    assert result.out.startswith("FROM smollm2:135m\n")
