"""Renders a chat so that only the template writes control tokens.

The template's own literals are marked, and not the client's text. So nothing that a client sends becomes a control
token, however the template trims, joins or rewrites it, and the template still sees the text as it was sent.
"""

import functools
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer
from transformers.utils.chat_template_utils import _compile_jinja_template

from parley.engines.text import tool_prompts
from parley.engines.text.control_tokens import ControlTokens, unmarked
from parley.engines.text.types import Chat
from parley.engines.text.vocabulary import Vocabulary
from parley.engines.types import Code, ParleyError

MAX_RENDER_SECONDS = 2  # of processor time: some templates read all the messages again for each one
GIL_SECONDS = 0.001  # that rendering keeps the GIL, where Python would let it keep the compute thread waiting for five

_RESERVED_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")
# Chats that show which control tokens a template builds from parts.
_PROBES = ("user", "system user", "user assistant", "user assistant tool", "user assistant tool_response")
_REPLY_GOES_ON = f"goeson{secrets.token_hex(8)}"  # marks the end of a begun reply, through any filter of a template

# The methods of a string that look for their first argument in it, and those of them that return none of its text.
_QUESTIONS = {"startswith", "endswith", "find", "rfind", "index", "rindex", "count"}
_SEARCHES = _QUESTIONS | {"split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix"}


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.control = ControlTokens(vocabulary, source)
        environment = _compile_jinja_template(source).environment  # transformers' sandbox, filters and functions
        environment.filters["unmarked"] = _unmarked_value
        tree = _Marker(self.control).visit(environment.parse(source))
        self._template = environment.from_string(tree.set_environment(environment))
        named = vocabulary.tokenizer.special_tokens_map
        self._named_tokens = {name: self.control.mark(token) for name, token in named.items()}
        self._built: set[str] = set()
        for roles in _PROBES:
            probe = Chat([{"role": role, "content": "Hello"} for role in roles.split()])
            with suppress(ParleyError):
                self._built |= self.control.begun(self._render(probe, 1 << 20))

    def render(self, chat: Chat, max_characters: int) -> str:
        """The text with its marks, for `control.encode`. It is cut off soon after `max_characters`."""
        for name in _RESERVED_VARIABLES:
            if name in chat.template_kwargs:
                raise ParleyError(Code.INVALID_REQUEST, f"chat_template_kwargs cannot set `{name}`.")
        if chat.continues:
            *earlier, begun = chat.messages
            chat = replace(chat, messages=[*earlier, begun | {"content": begun["content"] + _REPLY_GOES_ON}])
        if tool_prompts.may_need_adapting(chat):
            chat = tool_prompts.adapted(chat, self._places, self.control.mark)
        marked = self._render(chat, max_characters)
        if not chat.continues or len(unmarked(marked)) > max_characters:
            return marked
        before, found, _ = marked.partition(_REPLY_GOES_ON)
        if not found:
            raise refusal(ValueError("it leaves out the message that is to be continued."))
        return before

    @functools.cached_property
    def _places(self) -> tool_prompts.Places:
        def render(probe: Chat) -> str:
            with suppress(ParleyError):
                return self._render(probe, 1 << 20)
            return ""

        return tool_prompts.Places.probe(render)

    def _render(self, chat: Chat, max_characters: int) -> str:
        variables = {
            "messages": chat.messages,
            "tools": chat.tools,
            "documents": None,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        try:
            marked = self._run(self._named_tokens | variables | chat.template_kwargs, max_characters)
        except Exception as error:  # a template is a program, and may fail in any way on what it is given
            raise refusal(error) from None
        return self.control.complete(marked, self._built)

    def _run(self, variables: dict[str, Any], max_characters: int) -> str:
        pieces = []
        characters = 0
        began = time.thread_time()
        gil_released_at = time.perf_counter()
        for piece in self._template.generate(variables):
            pieces.append(piece)
            characters += len(unmarked(piece))
            if characters > max_characters:
                break
            if time.perf_counter() - gil_released_at > GIL_SECONDS:
                if time.thread_time() - began > MAX_RENDER_SECONDS:
                    raise TimeoutError(f"it takes more than {MAX_RENDER_SECONDS} s on this many messages and tools.")
                time.sleep(1e-6)
                gil_released_at = time.perf_counter()
        return "".join(pieces)


def refusal(error: Exception) -> ParleyError:
    return ParleyError(Code.INVALID_REQUEST, f"The chat template refused the request: {unmarked(str(error))[:1000]}")


class _Marker(NodeTransformer):
    """Marks a template's literals, and takes the marks off again wherever a value is compared or searched for."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        node.data = self._control.mark(node.data)
        return node

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        if isinstance(node.value, str):
            node.value = self._control.mark(node.value)
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        node.expr = _without_marks(node.expr)
        for operand in node.ops:
            operand.expr = _without_marks(operand.expr)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            return node
        node.arg = _without_marks(node.arg)
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = _without_marks(node.key)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        method = node.node
        if isinstance(method, nodes.Getattr) and method.attr in _SEARCHES and node.args:
            node.args[0] = _without_marks(node.args[0])
            if method.attr in _QUESTIONS:
                method.node = _without_marks(method.node)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name == "replace" and node.args:
            node.args[0] = _without_marks(node.args[0])
        elif node.name in ("length", "count") and node.node:
            node.node = _without_marks(node.node)
        return node


def _without_marks(expression: nodes.Expr) -> nodes.Expr:
    if isinstance(expression, nodes.List | nodes.Tuple):
        expression.items = [_without_marks(item) for item in expression.items]
        return expression
    return nodes.Filter(expression, "unmarked", [], [], None, None, lineno=expression.lineno)


def _unmarked_value(value: Any) -> Any:
    return unmarked(value) if isinstance(value, str) else value
