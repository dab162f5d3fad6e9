"""lm-evaluation-harness scores an adapter over HTTP as it does with PEFT. `make test-lm-eval` runs this."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from lorakit import Engine

pytestmark = pytest.mark.timeout(600)

QUESTIONS = [
    {"question": "The quick brown", "choices": ["fox", "dog sleeps", "sun"], "answer": 0},
    {"question": "and then the dog", "choices": ["jumps over", "sleeps in the warm sun", "日本"], "answer": 1},
    {"question": "Ünder the lazy", "choices": ["day", "quick", "dog"], "answer": 2},
    {"question": "all", "choices": ["day.", "night", "the naïve"], "answer": 0},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["dog"], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture
def evaluate(tmp_path):
    """Gives the model's responses to each task, flattened."""
    data = tmp_path / "questions.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}}
    for name, task in TASKS.items():
        config = {"task": name, "test_split": "test", "doc_to_text": "question", **source, **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(config))

    def run(kind, **arguments):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        results = lm_eval.simple_evaluate(kind, arguments, list(TASKS), task_manager=tasks, bootstrap_iters=0)
        return {
            name: [each for row in rows for each in row["filtered_resps"]] for name, rows in results["samples"].items()
        }

    return run


def test_local_completions_scores_an_adapter_as_peft_does(evaluate, model, adapters):
    local = {"pretrained": str(model), "dtype": "float32", "device": "cpu"}
    base, expected = evaluate("hf", **local), evaluate("hf", **local, peft=str(adapters["wide"]))
    with Engine(model, device="cpu", adapters=adapters) as engine:
        url = f"{engine.serve(port=0).url}/v1/completions"
        found = evaluate("local-completions", model="wide", tokenizer=str(model), base_url=url, batch_size=3)
    scores = [[score for score, _ in each["choice"]] + each["perplexity"] for each in (found, expected, base)]
    assert len(scores[0]) == 16
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert scores[0] != pytest.approx(scores[2], abs=0.05)
    assert [is_greedy for _, is_greedy in found["choice"]] == [is_greedy for _, is_greedy in expected["choice"]]
    assert found["writing"] == expected["writing"] != base["writing"]
