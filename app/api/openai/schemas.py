"""A quick check of a value against a JSON schema. It may say no to a value that fits, but never the reverse.

It runs on the event loop with a client's schema, so unlike a full validator it matches patterns in linear time,
fetches no reference, and stops after a fixed number of steps.
"""

import functools
import operator
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_STEPS = 10_000
MAX_DEPTH = 64
MAX_PATTERN_CHARACTERS = 256
PATTERN_STEPS = 500  # that one counts as

_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("contentMediaType", "contentEncoding", "$schema", "$comment", "$defs", "definitions", "x-guidance"),
}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-][01][0-9]:[0-5][0-9])"
_FORMATS = {  # their usual spellings
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "email": r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+$",
    "uri": r"^[a-z]+://[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+$",
}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {
    "minLength": (str, operator.ge),
    "maxLength": (str, operator.le),
    "minItems": (list, operator.ge),
    "maxItems": (list, operator.le),
}


def surely_fits(value: Any, schema: dict[str, Any]) -> bool:
    try:
        return _Check(schema).fits(value, schema, 0)
    except (LookupError, TypeError, AttributeError, SchemaError):  # the schema is wrong, or beyond this check
        return False


def _matches(pattern: str, value: str) -> bool:
    return len(pattern) <= MAX_PATTERN_CHARACTERS and _validator(pattern).isinstance_python(value)


@functools.lru_cache(maxsize=32)
def _validator(pattern: str) -> SchemaValidator:
    return SchemaValidator(core_schema.str_schema(pattern=pattern))


class _Check:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._steps = 0

    def fits(self, value: Any, schema: Any, depth: int) -> bool:
        if not self._step() or depth > MAX_DEPTH:
            return False
        if isinstance(schema, bool):
            return schema
        return all(self._step() and self._obeys(value, keyword, schema, depth + 1) for keyword in schema.keys())  # noqa: SIM118

    def _step(self) -> bool:
        """Counts a step, and returns whether it is within the limit."""
        self._steps += 1
        return self._steps <= MAX_STEPS

    def _obeys(self, value: Any, keyword: str, schema: dict[str, Any], depth: int) -> bool:
        rule = schema[keyword]
        match keyword:
            case "type":
                names = rule if isinstance(rule, list) else [rule]
                return any(self._step() and type(value) in _TYPES[name] for name in names[:MAX_STEPS])
            case "enum" | "const":
                choices = rule[:MAX_STEPS] if keyword == "enum" else [rule]
                self._steps += len(choices) // 16
                # The types are compared too, since True equals 1 in Python.
                scalar = not isinstance(value, list | dict)
                return scalar and any(each == value and type(each) is type(value) for each in choices)
            case "anyOf":
                return any(self.fits(value, each, depth) for each in rule[:MAX_STEPS])
            case "pattern" | "format":
                self._steps += PATTERN_STEPS
                return not isinstance(value, str) or _matches(rule if keyword == "pattern" else _FORMATS[rule], value)
            case "$ref":
                return self.fits(value, self._referred(rule), depth)
            case "items":
                return not isinstance(value, list) or all(self.fits(item, rule, depth) for item in value)
            case "required":
                return not isinstance(value, dict) or all(self._step() and name in value for name in rule)
            case "properties" | "additionalProperties":
                return not isinstance(value, dict) or self._members_fit(value, keyword, schema, depth)
        if keyword in _BOUNDS:
            return type(value) not in _TYPES["number"] or _BOUNDS[keyword](value, rule)
        if keyword in _SIZES:
            kind, compare = _SIZES[keyword]
            return not isinstance(value, kind) or compare(len(value), rule)
        return keyword in _ANNOTATIONS

    def _members_fit(self, value: dict[str, Any], keyword: str, schema: dict[str, Any], depth: int) -> bool:
        named = schema.get("properties", {})
        if keyword == "properties":
            return all(self.fits(member, named.get(name, True), depth) for name, member in value.items())
        return all(self.fits(member, name in named or schema[keyword], depth) for name, member in value.items())

    def _referred(self, reference: str) -> Any:
        if reference == "#":
            return self._root
        for section in ("$defs", "definitions"):
            name = reference[:1024].removeprefix(f"#/{section}/")
            if name.isidentifier() and reference == f"#/{section}/{name}":
                return self._root[section][name]
        return False
