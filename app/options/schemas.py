"""A client's JSON schema, as far as a grammar can enforce it."""

import re
from typing import Any

from parley.app.options.validation import shown
from parley.engines.types import Code, ParleyError

# llguidance knows these. Any other format only describes a string.
FORMATS = frozenset(["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"])
_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
}
# Look-around, a word boundary or a back-reference, after no backslash that would escape it.
_IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[bB1-9k])")
_MAPPINGS = "properties", "patternProperties", "$defs", "definitions"  # of names to schemas
_NESTED = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"
MAX_SPELLED_KEYS = 100  # of a mapping whose keys are an enum


def enforceable(schema: dict[str, Any], strict: bool, name: str) -> dict[str, Any]:
    """Without the keywords that no grammar can hold. With `strict` they are refused, at their place under `name`."""
    relaxed = _Walk(schema, strict).visit(schema, name)
    return relaxed if strict else relaxed | {"x-guidance": {"lenient": True}}  # for the rarer cases of other keywords


class _Walk:
    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self._root = root
        self._strict = strict

    def visit(self, schema: Any, place: str) -> Any:
        if isinstance(schema, list):
            return [self.visit(each, f"{place}.{index}") for index, each in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        kept = {}
        for keyword, rule in _with_known_format(self._with_keys_spelled_out(schema)).items():
            if keyword in _MAPPINGS and isinstance(rule, dict):
                kept[keyword] = {
                    name: self.visit(each, f"{place}.{keyword}.{name[:80]}") for name, each in rule.items()
                }
            elif keyword in _NESTED:
                kept[keyword] = self.visit(rule, f"{place}.{keyword}")
            elif not (keyword in _UNENFORCEABLE or (keyword == "pattern" and _IRREGULAR.search(str(rule)))):
                kept[keyword] = rule
            elif self._strict and not _asks_nothing(keyword, rule):
                problem = f"with `strict`, Parley cannot enforce `{keyword}`: {shown(rule)}"
                raise ParleyError(Code.UNSUPPORTED, f"{place[:500]}: {problem}. Remove it, or leave out `strict`.")
        return kept

    def _with_keys_spelled_out(self, schema: dict[str, Any]) -> dict[str, Any]:
        """A mapping whose keys are an enum becomes an object with those optional properties."""
        names = schema.get("propertyNames")
        definitions = self._root.get("$defs")
        if isinstance(names, dict) and isinstance(definitions, dict):
            names = definitions.get(str(names.get("$ref")).removeprefix("#/$defs/"), names)
        keys = names.get("enum") if isinstance(names, dict) else None
        values = schema.get("additionalProperties", True)
        is_flat = not (
            isinstance(values, dict) and any(key in values for key in ("properties", "propertyNames", *_NESTED))
        )
        if "properties" in schema or not (isinstance(keys, list) and len(keys) <= MAX_SPELLED_KEYS and is_flat):
            return schema
        rest = {keyword: rule for keyword, rule in schema.items() if keyword != "propertyNames"}
        return rest | {"properties": dict.fromkeys(map(str, keys), values), "additionalProperties": False}


def _with_known_format(schema: dict[str, Any]) -> dict[str, Any]:
    name = schema.get("format")
    if "format" not in schema or str(name) in FORMATS:
        return schema
    rest = {keyword: rule for keyword, rule in schema.items() if keyword != "format"}
    if version := re.fullmatch(r"uuid([1-8])", str(name)):  # pydantic's, which it then checks
        digit = "[0-9a-f]"
        return {
            "pattern": f"^{digit}{{8}}-{digit}{{4}}-{version[1]}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}$"
        } | rest
    return rest


def _asks_nothing(keyword: str, rule: Any) -> bool:
    return (keyword, rule) in (("uniqueItems", False), ("propertyNames", {"type": "string"}))
