"""Names for the prefixes of a prompt. The ingress has no tokenizer, so they end at messages, or at fixed lengths."""

import itertools
from collections.abc import Hashable, Iterator

from parley.app.tasks.task import Prefixes
from parley.engines.text.types import Chat, TextRequest

STEP_CHARACTERS = 256
STEP_TOKENS = 64
# Of a long prompt, the first are what others may share, and the last are where its own earlier requests ended.
FIRST_KEPT = 16
LAST_KEPT = 48


def prefixes_of(request: TextRequest) -> Prefixes:
    scope = hash((request.model, request.tenant, request.options.cache_salt))
    if isinstance(request.prompt, Chat):
        scope = hash((scope, repr(request.prompt.tools)))
    _, *chain = itertools.accumulate(_parts(request.prompt), lambda before, part: hash((before, part)), initial=scope)
    del chain[FIRST_KEPT:-LAST_KEPT]
    name = request.conversation or request.options.cache_key
    return Prefixes(chain, hash((request.model, request.tenant, name)) if name else None)


def _parts(prompt: str | list[int] | Chat) -> Iterator[Hashable]:
    if isinstance(prompt, Chat):
        return ((each["role"], str(each["content"]), repr(each.get("tool_calls"))) for each in prompt.messages)
    if isinstance(prompt, str):
        return (prompt[end - STEP_CHARACTERS : end] for end in range(STEP_CHARACTERS, len(prompt) + 1, STEP_CHARACTERS))
    return (tuple(prompt[end - STEP_TOKENS : end]) for end in range(STEP_TOKENS, len(prompt) + 1, STEP_TOKENS))
