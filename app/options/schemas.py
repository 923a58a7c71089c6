"""A client's JSON schema, as far as a grammar can enforce it."""

import re
from typing import Any

from parley.app.options.patterns import Patterns
from parley.app.options.validation import shown
from parley.engines.types import Code, ParleyError

# llguidance knows these. Any other format only describes a string.
FORMATS = frozenset(["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"])
_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
}
_MAPPINGS = "properties", "patternProperties", "$defs", "definitions"  # of names to schemas
_NESTED = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_NOTHING: dict[str, Any] = {"not": {}}  # zod 3's `undefined`
MAX_SPELLED_KEYS = 100  # of a mapping whose keys are an enum
MAX_SPELLED_NODES = 5000  # that those keys add to one schema, since many mappings can refer to one enum
NODE_CHARACTERS = 64  # a long key counts as several nodes


def enforceable(schema: dict[str, Any], strict: bool, name: str) -> dict[str, Any]:
    """Without the keywords that no grammar can hold. With `strict` they are refused, at their place under `name`."""
    relaxed = _Walk(schema, strict).visit(schema, name)
    return relaxed if strict else relaxed | {"x-guidance": {"lenient": True}}  # for the rarer cases of other keywords


class _Walk:
    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._patterns = Patterns()
        self._nodes_left = MAX_SPELLED_NODES
        self._shared: list[dict[str, Any]] = []  # new `$defs`, for each enclosing schema that `#` can mean

    def visit(self, schema: Any, place: str) -> Any:
        if isinstance(schema, list):
            return [self.visit(each, f"{place}.{index}") for index, each in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        if self._shared and not str(schema.get("$id", "")).partition("#")[0]:
            return self._keywords(schema, place)
        self._shared.append({})
        kept = self._keywords(schema, place)
        shared = self._shared.pop()
        if shared and isinstance(kept.setdefault("$defs", {}), dict):
            kept["$defs"] |= shared
        return kept

    def _keywords(self, schema: dict[str, Any], place: str) -> dict[str, Any]:
        keys = self._listed_keys(schema)
        kept: dict[str, Any] = {}
        for keyword, rule in _with_known_format(schema).items():
            if keyword in _MAPPINGS and isinstance(rule, dict):
                kept[keyword] = {
                    name: self.visit(each, f"{place}.{keyword}.{name[:80]}") for name, each in rule.items()
                }
            elif keyword in ("anyOf", "oneOf") and isinstance(rule, list):
                branches = [(index, each) for index, each in enumerate(rule) if each != _NOTHING]
                visited = [self.visit(each, f"{place}.{keyword}.{index}") for index, each in branches]
                kept[keyword] = visited or [False]
            elif keyword in _NESTED:
                kept[keyword] = self.visit(rule, f"{place}.{keyword}")
            elif keyword == "pattern" and isinstance(rule, str):
                regular = self._patterns.regular(rule)
                if regular is None:
                    self._leave_to_model(keyword, rule, place)
                else:
                    kept[keyword] = regular
            elif keyword not in _UNENFORCEABLE:
                kept[keyword] = rule
            elif not (_asks_nothing(keyword, rule) or (keyword == "propertyNames" and keys)):
                self._leave_to_model(keyword, rule, place)
        self._drop_irregular_keys(kept, place)
        if keys:
            values = kept.get("additionalProperties", True)
            kept["properties"] = dict.fromkeys(keys, self._reference(values) if len(keys) > 1 else values)
            kept["additionalProperties"] = False
        return kept

    def _leave_to_model(self, keyword: str, rule: Any, place: str) -> None:
        if self._strict:
            problem = f"with `strict`, Parley cannot enforce `{keyword}`: {shown(rule)}"
            raise ParleyError(Code.UNSUPPORTED, f"{place[:500]}: {problem}. Remove it, or leave out `strict`.")

    def _drop_irregular_keys(self, kept: dict[str, Any], place: str) -> None:
        patterns = kept.get("patternProperties")
        if not isinstance(patterns, dict):
            return
        kept["patternProperties"] = {}
        for pattern, values in patterns.items():
            regular = self._patterns.regular(pattern)
            if regular is None:
                self._leave_to_model("patternProperties", pattern, place)
                kept.pop("additionalProperties", None)  # which would now apply to that pattern's keys
            else:
                kept["patternProperties"][regular] = values

    def _listed_keys(self, schema: dict[str, Any]) -> list[str]:
        """Of a mapping whose keys are an enum, which becomes an object with those optional properties."""
        names = schema.get("propertyNames")
        definitions = self._root.get("$defs")
        if isinstance(names, dict) and isinstance(definitions, dict):
            names = definitions.get(str(names.get("$ref")).removeprefix("#/$defs/"), names)
        if not isinstance(names, dict) or "properties" in schema or "patternProperties" in schema:
            return []
        listed = [names["const"]] if "const" in names else names.get("enum")
        if not isinstance(listed, list) or len(listed) > MAX_SPELLED_KEYS or self._nodes_left < 0:
            return []
        keys = [str(key) for key in listed]
        self._nodes_left -= sum(1 + len(key) // NODE_CHARACTERS for key in keys)
        return keys if self._nodes_left >= 0 else []

    def _reference(self, values: Any) -> dict[str, str]:
        """A copy for each key would multiply with every level of nesting."""
        name = f"parley_values_{len(self._shared[-1])}"
        self._shared[-1][name] = values
        return {"$ref": f"#/$defs/{name}"}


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
