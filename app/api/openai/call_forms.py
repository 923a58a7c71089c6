"""Reads tool calls in the forms of Hermes and Qwen, Mistral, Llama 3, Phi-4-mini, Qwen3-Coder and gpt-oss."""

import json
import re
import secrets
import string
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

MISTRAL = "[TOOL_CALLS]"
LLAMA = "<|python_tag|>"
PHI = "functools"  # only at a reply's start
XML = "<function="
OPENINGS = "<tool_call>", MISTRAL, LLAMA, "<|tool_call|>", XML
# Some tokenizers mark these as special, and the engine would otherwise drop them.
MARKERS = (*OPENINGS, "</tool_call>", "<|/tool_call|>", "[CALL_ID]", "[ARGS]")
MAX_HEAD_CHARACTERS = 32  # after an opening, that may yet turn out to be more of it, such as Mistral's `[ARGS]`
MAX_BRANCHES = 256  # of a value's schema, that are searched for its types

_MARKER = re.compile("|".join(map(re.escape, OPENINGS)))
_WORD = re.compile(r"\s*([\w.-]{0,128})")
_OPENING = re.compile(
    r"(?:<tool_call>\s*)?<function=(?P<xml>[^>\s]{1,200})>\s*"
    r"|(?:\[TOOL_CALLS\](?:\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?)?"
    r"|<tool_call>|<\|tool_call\|>|<\|python_tag\|>|(?=<function=))\s*"
)
_CLOSING = re.compile(r"\s*(?:</function>)?\s*(?:</tool_call>|<\|/tool_call\|>|<\|call\|>)?\s*")
_ANOTHER = re.compile(r'[;,]?\s*(?=\{\s*"(?:name|type)")')
_CUT_ANOTHER = '{"name"', '{"type"'
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*(?:,\s*|(?=\]))")
# A value may hold `</function>`. The second form is for a model that leaves its last parameter open.
_XML_END = re.compile(r"(?<=</parameter>)\s*</function>|</function>\s*</tool_call>")
_PARAMETER = re.compile(r"<parameter=([^>\n]{1,200})>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL)
_PYTHON_VALUES = {"True": True, "False": False, "None": None}  # as a template writes them
_DECODER = json.JSONDecoder()

Call = dict[str, Any]  # as a reply has it
Schemas = Mapping[str, dict[str, Any]]  # of the functions' parameters, by their names


@dataclass(slots=True)
class Reading:
    """Of a text that starts with a call. It stops at the first call that is not whole."""

    calls: list[Call] = field(default_factory=list)
    text: str = ""  # between and after them
    unfinished: bool = False
    malformed: bool = False  # no more text could mend it


class _UnfinishedError(Exception):
    pass


def find_opening(text: str, start: int, names: Collection[str], starts_line: bool) -> tuple[int, bool]:
    """Where the next call may begin, or the text's end, and whether one surely does.

    Prose can mention a marker, so in mid-line it counts only if what follows it looks like a call.
    """
    for marker in _MARKER.finditer(text, start):
        space = marker.start()
        while space > start and text[space - 1].isspace():
            space -= 1
        if (starts_line and space == start) or "\n" in text[space : marker.start()]:
            return marker.start(), True
        following = _WORD.match(text, marker.end())
        assert following
        word = following[1]
        rest = text[following.end() : following.end() + len(XML)]
        if word:
            opens = word in names or (marker[0] == MISTRAL and rest.startswith("["))
            is_undecided = not rest
        else:
            opens = marker[0] != XML and rest.startswith(("{", "[", XML))
            is_undecided = rest != XML and XML.startswith(rest)
        if opens or is_undecided:
            return marker.start(), not is_undecided
    return len(text), False


def begun_marker(text: str, markers: tuple[str, ...]) -> int:
    """Where the text ends in the start of one of them, or else its end."""
    sizes = [size for marker in markers for size in range(len(marker)) if text.endswith(marker[:size])]
    return len(text) - max(sizes, default=0)


def read(text: str, schemas: Schemas, is_cut: bool = False, text_from: int = 0) -> Reading:
    """`is_cut` says that the token limit ended it. Text that stands before `text_from` is left out."""
    reading = Reading()
    position = 0
    while True:
        start, found = find_opening(text, position, schemas, starts_line=True)
        if not found:
            end = position + _before_cut_call(text[position:start]) if is_cut else len(text)
            reading.text += text[max(position, text_from) : end]
            return reading
        reading.text += text[max(position, text_from) : start]
        opening = _OPENING.match(text, start)
        assert opening
        try:
            position = _read_calls(text, opening, schemas, reading.calls)
        except _UnfinishedError:
            reading.unfinished = True
            return reading
        except (ValueError, RecursionError):
            reading.malformed = True
            return reading


def _before_cut_call(tail: str) -> int:
    """How much of the text after the last call is surely no part of its closing, or of another call."""
    compact = "".join(tail.split()).lstrip(";,")
    if any(head.startswith(compact) for head in _CUT_ANOTHER):
        return 0
    return begun_marker(tail, (*MARKERS, "</function>", "<|call|>"))


def _read_calls(text: str, opening: re.Match[str], schemas: Schemas, calls: list[Call]) -> int:
    """Adds those that follow one opening. Returns where they end."""
    name = opening["xml"] or opening["name"]
    start = opening.end()
    if opening["xml"] and not text.startswith("{", start):
        end = _xml_end(text, start)
        calls.append(_call({"name": name, "arguments": _parameters(text[start:end], schemas.get(name, {}))}))
        return _after(_CLOSING, text, end)
    while True:
        if not name and text.startswith("[", start):
            end = _read_list(text, start, calls)
        else:
            value, end = _json_at(text, start)
            calls.append(_call({"name": name, "arguments": value} if name else value))
        end = _after(_CLOSING, text, end)
        start = _after(_ANOTHER, text, end)
        if name or not _ANOTHER.match(text, end):
            return end


def _xml_end(text: str, start: int) -> int:
    if text.startswith("</function>", start):
        return start
    end = _XML_END.search(text, start)
    if not end:
        raise _UnfinishedError
    return end.start()


def _read_list(text: str, start: int, calls: list[Call]) -> int:
    """An element at a time, so that the calls before a cut or a fault are kept."""
    position = _after(_SPACE, text, start + 1)
    while not text.startswith("]", position):
        value, end = _json_at(text, position)
        calls.append(_call(value))
        separator = _SEPARATOR.match(text, end)
        if not separator:
            raise ValueError("not a list") if text[end:].strip() else _UnfinishedError
        position = separator.end()
    return position + 1


def _after(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _json_at(text: str, start: int) -> tuple[Any, int]:
    with suppress(ValueError):
        return _DECODER.raw_decode(text, start)
    rest = text[start:]
    try:
        pydantic_core.from_json(rest)
    except ValueError as error:
        may_go_on = str(error).startswith("EOF") or rest.startswith("<function=") or len(rest) < MAX_HEAD_CHARACTERS
        if not may_go_on:
            raise
    raise _UnfinishedError


def _parameters(body: str, schema: dict[str, Any]) -> dict[str, Any]:
    """XML's values have no quotes, so the schema says which are strings."""
    properties: dict[str, Any] = {}
    for branch in _branches(schema, schema):
        if isinstance(branch.get("properties"), dict):
            properties = branch["properties"] | properties
    return {key: _typed(value, _types(properties.get(key), schema)) for key, value in _PARAMETER.findall(body)}


def _typed(value: str, types: list[Any]) -> Any:
    if "string" in types and not ("null" in types and value in ("null", "None")):
        return value
    with suppress(ValueError):
        return pydantic_core.from_json(value, allow_inf_nan=False)
    return _PYTHON_VALUES.get(value.strip(), value)


def _types(schema: Any, root: dict[str, Any]) -> list[Any]:
    types: list[Any] = []
    for branch in _branches(schema, root):
        own = branch.get("type")
        types += own[:MAX_BRANCHES] if isinstance(own, list) else [own]
        choices = [branch["const"]] if "const" in branch else branch.get("enum")
        if isinstance(choices, list):
            kinds = set(map(type, choices[:MAX_BRANCHES]))
            types += [name for kind, name in ((str, "string"), (type(None), "null")) if kind in kinds]
    return types


def _branches(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, and those that it refers to or combines. References can form a loop, hence the limit."""
    waiting = deque([schema])
    for _ in range(MAX_BRANCHES):
        if not waiting:
            return
        branch = waiting.popleft()
        if not isinstance(branch, dict):
            continue
        yield branch
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(branch.get(keyword), list):
                waiting += branch[keyword][:MAX_BRANCHES]
        if isinstance(branch.get("$ref"), str):
            waiting.append(_referred(branch["$ref"], root))


def _referred(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for key in reference[:1024].split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    (value["name"] + arguments).encode()  # JSON can spell half a surrogate pair, which no reply can carry
    # Nine letters and digits, because Mistral's templates accept no other ID when it comes back.
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": identifier, "type": "function", "function": {"name": value["name"], "arguments": arguments}}
