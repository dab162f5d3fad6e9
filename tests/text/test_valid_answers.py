"""A grammar lets through exactly the JSON that fits its schema, as jsonschema judges, however that is written."""

import json
from random import Random

import jsonschema
import numpy as np
import pytest
import tiny

from lorakit import LorakitError
from lorakit.text.grammars.grammar import GrammarCompilers
from lorakit.text.grammars.translation import RequestSchema, translate

TOKENIZER = tiny.make_tokenizer()
COMPILERS = GrammarCompilers()
KEYS = ["a", "ab", "b", "city", "unit", "é/🙂", 'q"\\', ""]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
# Each with values that fit it.
SCALARS = [
    ({"type": "string"}, ["", "Tromsø 🙂", 'a/b\n"\\\x7f']),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["é🙂", "abc"]),
    ({"type": "string", "pattern": "^[a-c]+$"}, ["abc"]),
    ({"type": ["integer", "null"]}, [None, -3, 0, 10**20]),
    ({"type": "number"}, [1e-7, -2.5, 3]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1, 1.0, 0.5, 1e-05, 2.5e-07]),
    ({"type": "number", "minimum": -2.5e-06, "exclusiveMaximum": 1e17}, [-2e-06, -1.5e-06, 0, 0.0, 12.25, 3e16]),
    (DIGIT, [0, 9]),
    ({"type": "boolean"}, [True, False]),
    ({"enum": ["ø/", 2, 0.5, 1e-05, None, False]}, ["ø/", 2, 2.0, 0.5, 1e-05, None, False]),
    ({"const": {"a": [1, {}], "b": "x"}}, [{"a": [1, {}], "b": "x"}]),
    ({}, [{"z": [1.5, None], "y": {}}, "x"]),
]
MISFITS = [None, True, "zzzz", "", -7, 2e-06, -3e-06, 10**17, 10.5, [], [None], {}, {"a": None}]


def grammar_of(schema):
    rules = translate(COMPILERS.sandbox, "json_schema", [RequestSchema(json.dumps(schema), True, "json_schema")])
    layers = rules.starting_with(f"lead {rules.names[0]} trail")
    return COMPILERS.of(TOKENIZER).compile("json_schema", layers, frozenset({tiny.END}))


def accepts(grammar, text):
    grammar = grammar.copy()
    for token in [*TOKENIZER.encode(text), tiny.END]:
        if not grammar.count_allowed([token]):
            return False
        grammar.advance(token)
    return True


def wander(grammar, random, own_start="", steps=5000):
    """What a model with no idea writes. It likes punctuation, so that it gets to an end."""
    texts = [TOKENIZER.decode([token]) for token in range(len(TOKENIZER))]
    liking = np.array([50 if text in '",]}' else 0.01 if text.isspace() else 1 for text in texts])
    grammar = grammar.copy()
    tokens = TOKENIZER.encode(own_start)
    for token in tokens:
        grammar.advance(token)
    grammar.start_steering()
    for _ in range(steps):
        allowed = grammar.allowed((), len(texts))
        if allowed[tiny.END]:
            return TOKENIZER.decode(tokens)
        tokens += random.choices(range(len(texts)), (liking * allowed).tolist())
        grammar.advance(tokens[-1])
    raise AssertionError(f"No end: {TOKENIZER.decode(tokens)[:500]}")


def shuffled(random, value):
    if isinstance(value, dict):
        return {key: shuffled(random, value[key]) for key in random.sample(list(value), len(value))}
    return [shuffled(random, item) for item in value] if isinstance(value, list) else value


def any_spelling(random, value):
    spacing = [{}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}, {"indent": 4}, {"indent": "\t"}]
    text = json.dumps(shuffled(random, value), ensure_ascii=random.random() < 0.5, **random.choice(spacing))
    if random.random() < 0.3:
        text = text.replace("\n", random.choice(["\r\n", " \n", "\n\n"])).replace("/", "\\/")
    return text


def random_case(random, depth=3):
    """A schema, and a value that fits it."""
    kind = random.choice(["scalar", "object", "object", "object", "array", "anyOf", "allOf"]) if depth else "scalar"
    if kind == "scalar":
        schema, values = random.choice(SCALARS)
        return schema, random.choice(values)
    schemas, values = zip(*(random_case(random, depth - 1) for _ in range(random.randint(1, 3))), strict=True)
    if kind == "anyOf":
        return {"anyOf": list(schemas)}, random.choice(values)
    if kind == "array":
        items = [*values, *[values[-1]] * random.randint(0, 1)]
        schema = {"type": "array", "prefixItems": list(schemas[:-1]), "items": schemas[-1]}
        limits = [{}, {"minItems": len(items)}, {"maxItems": len(items)}, {"minItems": 1, "maxItems": 5}]
        return schema | random.choice(limits), items

    keys = random.sample(KEYS, len(schemas))
    value = {key: each for key, each in zip(keys, values, strict=True) if random.random() < 0.8}
    schema = {"type": "object", "properties": dict(zip(keys, schemas, strict=True))}
    schema["required"] = [key for key in value if random.random() < 0.6]
    others = random.choice([{}, {"additionalProperties": False}, {"additionalProperties": DIGIT}])
    if others.get("additionalProperties", True) and random.random() < 0.5:
        value[keys[0] + "_"] = 7
    limits = [{}, {}, {"minProperties": min(1, len(value))}, {"maxProperties": len(value)}]
    schema |= others | random.choice(limits)
    if kind == "allOf":
        required = {"required": schema.pop("required")}
        return {"allOf": [required, schema]}, value
    return schema, value


def damaged(random, value):
    """With one thing changed, which may well still fit."""
    if isinstance(value, dict) and value and random.random() < 0.9:
        key = random.choice(list(value))
        without = {other: each for other, each in value.items() if other != key}
        return random.choice([without, value | {"more": None}, *[value | {key: damaged(random, value[key])}] * 2])
    if isinstance(value, list) and value and random.random() < 0.9:
        return random.choice([value[:-1], value + value[-1:], [*value[:-1], damaged(random, value[-1])]])
    return random.choice(MISFITS)


@pytest.mark.parametrize("seed", range(40))
def test_what_fits_comes_through_and_nothing_else_does(seed):
    random = Random(seed)
    schema, value = random_case(random)
    grammar = grammar_of(schema)
    judge = jsonschema.Draft202012Validator(schema)
    judge.validate(value)
    for each in [value, value, *(damaged(random, value) for _ in range(4))]:
        text = any_spelling(random, each)
        assert accepts(grammar, text) == judge.is_valid(each), (schema, text)
    text = " \n" + any_spelling(random, value) + "\t"
    for length in (0, random.randrange(len(text)), random.randrange(len(text)), len(text)):
        judge.validate(json.loads(wander(grammar, random, own_start=text[:length])))


def wide(count, required, **more):
    properties = {f"k{index}": {"const": index} for index in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)[:required], **more}


@pytest.mark.parametrize(("count", "required"), [(56, 56), (100, 3), (80, 70)])
@pytest.mark.parametrize("is_open", [False, True])
def test_an_object_with_more_keys_than_bits_still_takes_any_order(count, required, is_open):
    random = Random(count)
    schema = wide(count, required, additionalProperties=is_open)
    grammar = grammar_of(schema)
    value = {f"k{index}": index for index in range(count)}
    assert accepts(grammar, json.dumps(shuffled(random, value)))
    assert not accepts(grammar, json.dumps({key: each for key, each in value.items() if key != "k1"}))
    if not is_open:
        jsonschema.validate(json.loads(wander(grammar, random)), schema)


@pytest.mark.parametrize("schema", [wide(600, 600), wide(70, 70, maxProperties=70)], ids=["600", "maxProperties"])
def test_required_keys_beyond_all_limits_come_in_any_order_and_a_repeat_is_named(schema):
    grammar = grammar_of({"type": "array", "items": schema})
    value = shuffled(Random(0), {key: each["const"] for key, each in schema["properties"].items()})
    assert accepts(grammar, json.dumps([value]))
    for token in TOKENIZER.encode("[" + json.dumps(value).replace('"k7": 7', '"k8": 8')):
        grammar.advance(token)
    assert grammar.count_allowed(TOKENIZER.encode("]")) == 0
    grammar.start_steering()
    with pytest.raises(LorakitError, match="repeats the key 'k8'"):
        grammar.allowed((), len(TOKENIZER))


@pytest.mark.parametrize("steered_from", [None, 0, 12])
@pytest.mark.parametrize("last_key", ["a", "b"])
def test_a_repeated_key_does_not_count_towards_min_properties(steered_from, last_key):
    grammar = grammar_of({"type": "object", "minProperties": 2})
    for place, character in enumerate(f'{{"a": 1, "{last_key}": 2}}'):
        if place == steered_from:
            grammar.start_steering()
        grammar.advance(*TOKENIZER.encode(character))
    assert grammar.count_allowed([tiny.END]) == (last_key == "b")
    if last_key == "a":
        with pytest.raises(LorakitError, match="repeats the key 'a'"):
            grammar.allowed((), len(TOKENIZER))


def test_a_repeat_is_found_in_an_object_that_closes_with_its_parent():
    schema = wide(70, 70, maxProperties=80, additionalProperties={"$ref": "#"})
    grammar = grammar_of(schema)
    whole = json.dumps({f"k{index}": index for index in range(70)})
    inner = whole.replace('"k7": 7', '"k8": 8')
    for token in TOKENIZER.encode(f'{whole[:-1]}, "inner": {inner}}}'):
        grammar.advance(token)
    with pytest.raises(LorakitError, match="repeats the key 'k8'"):
        grammar.allowed((), len(TOKENIZER))


def test_a_steered_model_is_led_through_required_keys_beyond_all_limits():
    grammar = grammar_of(wide(70, 70, maxProperties=80))
    grammar.start_steering()
    for token in TOKENIZER.encode('{"k0": 0, "k'):
        grammar.advance(token)
    assert TOKENIZER.decode(np.flatnonzero(grammar.allowed((), len(TOKENIZER)))) == "1"


@pytest.mark.parametrize("kind", ["patterns", "keys outside ASCII"])
def test_a_large_schema_compiles_within_the_limits(kind):
    if kind == "patterns":
        properties = {f"f{index}": {"type": "string", "pattern": f"^a{index}[a-z]+$"} for index in range(1450)}
        value = {"f9": "a9z", "f1": "a1b"}
    else:
        keys = ["".join(chr(0x4E00 + index * 7 + place * 131) for place in range(6)) for index in range(500)]
        properties = dict.fromkeys(keys, True)
        value = {keys[9]: 1, keys[2]: 1, "other": 1}
    assert accepts(grammar_of({"properties": properties}), json.dumps(value))


def test_two_large_objects_are_not_mixed_up():
    schema = wide(70, 70)
    keys = schema.pop("required")
    grammar = grammar_of(schema | {"anyOf": [{"required": keys[1:]}, {"required": keys[:-1]}]})
    assert accepts(grammar, json.dumps({f"k{index}": index for index in reversed(range(1, 70))}))
    assert not accepts(grammar, json.dumps({f"k{index}": index for index in range(1, 69)}))


@pytest.mark.parametrize("own_start", ["", "\n\n\t", '\t{\t\t"town"  :  { \n"é": [ \n1,\t2]},\n\n"n": 1.50'])
@pytest.mark.parametrize("others", [True, {"type": ["object", "number"]}])
def test_a_steered_model_gets_no_padding_and_no_key_of_its_own(own_start, others):
    grammar = grammar_of({"type": "object", "required": ["city"], "additionalProperties": others})
    for token in TOKENIZER.encode(own_start):
        grammar.advance(token)
    grammar.start_steering()
    for token in TOKENIZER.encode("," if "{" in own_start else "{"):
        grammar.advance(token)
    endings = ['"city": 1}', '\n  "city": 1, "more": 1\n}', '"more": 1, "city": 1}', '\t"city": 1}', '"city": 1} ']
    fits = [grammar.count_allowed([*tokens, tiny.END]) > len(tokens) for tokens in map(TOKENIZER.encode, endings)]
    assert fits == [True, True, False, False, False]


def test_a_number_that_white_space_has_ended_does_not_go_on():
    grammar = grammar_of({"type": "integer"})
    for token in TOKENIZER.encode("1\t"):
        grammar.advance(token)
    grammar.start_steering()
    assert np.flatnonzero(grammar.allowed((), len(TOKENIZER))).tolist() == [tiny.END]


def test_any_number_of_the_models_own_keys_may_precede_a_required_one():
    grammar = grammar_of({"type": "object", "required": ["city"]})
    others = {f"other{index}": 0 for index in range(40)}
    assert accepts(grammar, json.dumps(others | {"city": 1}))
    assert not accepts(grammar, json.dumps(others))


TREE = {"type": "object", "properties": {"a": DIGIT, "b": {"$ref": "#", "required": ["a"]}}}
PATTERNS = {"properties": {"x1": {"minimum": 5}}, "patternProperties": {r"(^x\d$|y)": DIGIT}}
TAGGED = {"required": ["t"], "type": "object", "oneOf": [{"properties": {"t": {"const": tag}}} for tag in "ab"]}


@pytest.mark.parametrize(
    ("schema", "fitting", "unfit"),
    [
        (TREE, ['{"b": {"b": {"a": 1}, "a": 2}}'], ['{"b": {}}']),
        (PATTERNS, ['{"aya": 1, "x1": 5, "x22": ""}'], ['{"x1": 4}', '{"x1": 10}', '{"x2": ""}', '{"\\u0079": ""}']),
        (TAGGED, ['{"z": 1, "t": "b"}'], ['{"t": "c"}']),
        ({"properties": {"a": DIGIT}}, ['{"a": 1, "a": 2}'], ['{"\\u0061": ""}', '{"a": 1, "a": ""}']),
        (wide(2, 0, additionalProperties=False), ['{"k1": 1, "k0": 0}'], ['{"k0": 0, "k0": 0}']),
        (wide(3, 0, minProperties=2, maxProperties=2), ['{"k2": 2, "z": 0}'], ['{"k2": 2}', '{"a":1,"b":1,"c":1}']),
        ({"properties": {"a": {"allOf": [DIGIT, {"minimum": 10}]}}}, ["{}", '{"ab": 1}'], ['{"a": 9}']),
        ({"type": "number", "minimum": 0, "maximum": 1}, ["0.50", "1.00", "1E-3"], ["1.01", "1e1", "1.5e0"]),
        ({"maxItems": 2**63, "maxLength": 2**63, "maxProperties": 2**63}, ["[1]", '"a"', '{"a": 1}'], ["["]),
        ({"exclusiveMinimum": True, "minimum": 0, "maximum": 0.5}, ["0.1", "1e-9"], ["0", "0.0"]),
        ({"properties": {"éé": DIGIT}}, ['{"\\u00e9": ""}'], ['{"é\\u00e9": ""}', '{"\\u00E9\\u00E9": ""}']),
        ({"enum": ["C"], "nullable": True}, ["null", '"C"'], ['"F"']),
    ],
)
def test_particular_schemas(schema, fitting, unfit):
    grammar = grammar_of(schema)
    assert [text for text in fitting + unfit if accepts(grammar, text)] == fitting
