"""Which of a schema's keywords a grammar gets."""

import json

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
