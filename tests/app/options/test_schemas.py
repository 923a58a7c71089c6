"""Which of a schema's keywords a grammar gets."""

import json

import jsonschema
import llguidance
import pytest

from parley.app.options.schemas import FORMATS, enforceable
from parley.engines.types import ParleyError

TEXT = {"type": "string"}


def compiles(schema):
    return not llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema)))


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("contains", {"type": "array", "contains": TEXT}),
        ("not", {"not": TEXT}),
        ("if", {"if": TEXT, "then": {"minLength": 1}}),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 2}}),
        ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}),
        ("pattern", TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}),
        ("pattern", TEXT | {"pattern": r"(a)\1"}),
    ],
)
def test_what_no_grammar_holds_is_dropped_or_with_strict_refused_at_its_place(keyword, schema):
    nested = {"type": "object", "properties": {"not": {"anyOf": [schema, {"type": "null"}]}}}
    relaxed = enforceable(nested, False, "schema")
    del relaxed["x-guidance"]
    assert not compiles(nested) and compiles(relaxed) and "not" in relaxed["properties"]
    with pytest.raises(ParleyError, match=rf"^schema\.properties\.not\.anyOf\.0: .*`{keyword}`"):
        enforceable(nested, True, "schema")


@pytest.mark.parametrize("name", [*sorted(FORMATS), "uuid4", "path", "binary", "cuid2"])
def test_every_format_is_served_even_with_strict(name):
    served = enforceable(TEXT | {"format": name}, True, "")
    assert compiles(served) and ("format" in served) == (name in FORMATS)


def test_keys_of_an_enum_and_of_zods_records_are_served_with_strict():
    mapping = {"type": "object", "additionalProperties": TEXT}
    served = enforceable(mapping | {"propertyNames": {"enum": ["a"]}}, True, "")
    assert served == {"type": "object", "properties": {"a": TEXT}, "additionalProperties": False}
    assert enforceable(mapping | {"propertyNames": TEXT}, True, "") == mapping


def mapping_of(values, keys="ab"):
    return {"type": "object", "propertyNames": {"enum": list(keys)}, "additionalProperties": values}


def test_nested_mappings_grow_by_their_sum_and_not_their_product():
    schema = TEXT
    for _ in range(8):
        schema = mapping_of({"patternProperties": {"a": schema}}, map(str, range(100)))
    assert len(json.dumps(enforceable(schema, True, ""))) < 50_000


def test_many_mappings_of_one_enum_are_spelled_out_within_a_budget():
    mappings = {str(number): {"propertyNames": {"$ref": "#/$defs/Key"}} for number in range(2000)}
    schema = {"$defs": {"Key": {"enum": [f"{number:0500}" for number in range(100)]}}, "properties": mappings}
    assert len(json.dumps(enforceable(schema, False, ""))) < 500_000
    with pytest.raises(ParleyError, match="propertyNames"):
        enforceable(schema, True, "")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (mapping_of({"type": "array", "items": TEXT}), {"a": ["x"]}, [{"a": [1]}, {"c": []}]),
        (mapping_of({"anyOf": [TEXT, {"type": "null"}]}), {"b": None}, [{"b": 1}, {"c": None}]),
        (mapping_of(mapping_of(TEXT)) | {"required": ["a"]}, {"a": {"b": ""}}, [{}, {"a": {"c": ""}}]),
        ({"propertyNames": {"const": "a"}, "additionalProperties": TEXT}, {"a": ""}, [{"b": ""}]),
        ({"items": mapping_of(TEXT) | {"$id": "urn:inner"}}, [{"a": ""}], [[{"a": 1}]]),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", [1]),
        (TEXT | {"pattern": "^a[^]*$"}, "a\n", ["b"]),
    ],
)
def test_what_pydantic_and_zod_write_is_enforced(schema, good, bad):
    served = enforceable(schema, True, "")
    validator = jsonschema.Draft202012Validator(served)
    assert compiles(served) and validator.is_valid(good) and not any(map(validator.is_valid, bad))


@pytest.mark.parametrize(
    "pattern",
    ["(^a$)|(^b$)", "^(a|$)", "(?:^a$|^b$)", "^[$^]$", r"a\^\$b", "^(?:^a)$", "(a$)$", "a(^b)", "(^a)+", "(a|$)b"],
)
def test_a_pattern_with_inner_anchors_is_kept_exactly_if_a_grammar_holds_it(pattern):
    schema = TEXT | {"pattern": pattern}
    assert ("pattern" in enforceable(schema, False, "")) == compiles(schema)


def test_a_key_pattern_with_look_ahead_is_left_to_the_model():
    schema = {"type": "object", "patternProperties": {"^(?!a)": TEXT}, "additionalProperties": False}
    relaxed = enforceable(schema, False, "")
    assert compiles(relaxed) and "additionalProperties" not in relaxed
    with pytest.raises(ParleyError, match="patternProperties"):
        enforceable(schema, True, "")
