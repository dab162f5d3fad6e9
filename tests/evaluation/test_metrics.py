"""The metrics that are built in, and the expected answer that every metric is given."""

import pytest

from lorakit.evaluation.data.examples import parse_example
from lorakit.evaluation.metrics import BUILT_IN
from lorakit.evaluation.options import EvaluationOptions
from lorakit.evaluation.scoring.answers import expected_output


@pytest.mark.parametrize(
    ("output", "expected", "is_found"),
    [
        ("It is PARIS.", " Paris", True),
        ("It is 42.", "4", False),
        ("Ein Käsebrot", "Käse", False),
        ("首都是北京。", "北京", True),
        ("首都是南京。", "北京", False),
        ("答案是4个", "4", True),
        ("答案是42个", "4", False),
        ("それはコーヒーです", "コーヒー", True),
        ("수도는 서울입니다", "서울", True),
        ("เมืองหลวงคือกรุงเทพครับ", "กรุงเทพ", True),
        ("यह काम है", "का", False),
        ("यह कमी है", "कम", False),
    ],
)
def test_contains_finds_whole_words_in_any_script(output, expected, is_found):
    assert BUILT_IN["contains"](output, expected) is is_found


@pytest.mark.parametrize(
    ("output", "expected", "is_same"),
    [
        ('```json\n{"b": [1.0, null], "a": true}\n```', '{"a": true, "b": [1, null]}', True),
        ('{"a": 1}', '{"a": true}', False),
        ("[false]", "[0.0]", False),
        ('"1"', "1", False),
        ('{"a": ', '{"a": 1}', False),
    ],
)
def test_json_compares_values_by_the_types_of_json(output, expected, is_same):
    assert BUILT_IN["json"](output, expected) is is_same


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "assistant"},
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": []},
        {"from": "gpt", "value": None},
    ],
)
def test_a_call_without_words_is_expected_as_the_call_alone(answer):
    calls = [{"type": "function", "function": {"name": "look", "arguments": {"city": "Oslo"}}}]
    row = {"messages": [{"role": "user", "content": "Rain?"}, answer | {"tool_calls": calls}]}
    example = parse_example(row, EvaluationOptions(), label_names=[])
    assert expected_output(example.answer) == 'look({"city": "Oslo"})'
