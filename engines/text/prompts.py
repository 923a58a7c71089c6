"""Turns a prompt into tokens, with work that the model's context bounds, however long the prompt is."""

from jinja2 import TemplateError

from parley.engines.text.chat import ChatTemplate, refusal
from parley.engines.text.control_tokens import unmarked
from parley.engines.text.types import Chat
from parley.engines.text.vocabulary import Vocabulary
from parley.engines.types import Code, ParleyError

USUAL_TOKEN_CHARACTERS = 4
SLICE_CHARACTERS = 8192
# gpt-oss chooses its reply's channel itself, for which a guide leaves it no room.
OPEN_HEADER = "<|start|>assistant"
FINAL_CHANNEL = "<|channel|>final<|message|>"


def too_long(problem: str, context_length: int) -> ParleyError:
    """In the words by which LiteLLM and LangChain know it."""
    limit = f"This model's maximum context length is {context_length} tokens"
    return ParleyError(Code.CONTEXT_LENGTH_EXCEEDED, f"{limit}, and the prompt is too long. {problem}.")


class PromptReader:
    """Safe to use from several threads."""

    def __init__(self, vocabulary: Vocabulary, context_length: int) -> None:
        self._vocabulary = vocabulary
        self.context_length = context_length
        self._max_characters = context_length * vocabulary.max_token_characters
        self._templates: dict[str, ChatTemplate] = {}  # by source: a model may have another for tools

    def read(
        self,
        prompt: str | list[int] | Chat,
        hidden: frozenset[int],
        add_special_tokens: bool = True,
        guided: bool = False,
    ) -> tuple[list[int], str]:
        """Its tokens and its text."""
        if isinstance(prompt, list):
            tokens = self._checked(prompt)
            return tokens, self._vocabulary.decode([token for token in tokens if token not in hidden])
        if isinstance(prompt, str):
            self._refuse_far_too_long(prompt)
            return self._checked(self._vocabulary.encode(prompt, add_special_tokens)), prompt
        template = self._template(prompt)
        marked = template.render(prompt, self._max_characters)
        if guided and unmarked(marked).endswith(OPEN_HEADER):
            marked += template.control.mark(FINAL_CHANNEL)
        text = unmarked(marked)
        self._refuse_far_too_long(text)
        return self._checked(template.control.encode(marked)), text

    def _template(self, chat: Chat) -> ChatTemplate:
        tokenizer = self._vocabulary.tokenizer
        if not tokenizer.chat_template:
            raise ParleyError(
                Code.INVALID_REQUEST, "This model has no chat template: set `chat_template` in its configuration."
            )
        try:
            source = tokenizer.get_chat_template(tools=chat.tools)
            if source not in self._templates:
                self._templates[source] = ChatTemplate(source, self._vocabulary)
        except (TemplateError, ValueError) as error:
            raise refusal(error) from None
        return self._templates[source]

    def _refuse_far_too_long(self, text: str) -> None:
        """Tokenising takes hundreds of bytes for each character, so a text that may not fit is counted in slices."""
        if len(text) > self._max_characters:
            raise too_long(f"The prompt has over {self._max_characters} characters", self.context_length)
        if len(text) <= max(SLICE_CHARACTERS, USUAL_TOKEN_CHARACTERS * self.context_length):
            return
        at_least = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            tokens = self._vocabulary.encode(text[start : start + SLICE_CHARACTERS])
            # A cut may break one token into its letters.
            at_least += max(0, len(tokens) - self._vocabulary.max_token_characters)
            if at_least >= self.context_length:
                raise too_long(f"The prompt has at least {at_least} tokens", self.context_length)

    def _checked(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self.context_length:
            raise too_long(f"The prompt has {len(tokens)} tokens", self.context_length)
        return self._vocabulary.checked(tokens, "The prompt")
