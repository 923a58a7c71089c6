"""A model's tokenizer and chat template."""

import re
from pathlib import Path
from typing import Any

import transformers
from tokenizers import decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from engines.text.types import Chat
from engines.types import Code, ParleyError

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """Safe to use from several threads."""

    def __init__(self, source: Path | str, size: int, chat_template: str | None = None, **where: Any) -> None:
        """`where` may have a `revision`, and `trust_remote_code`."""
        where = {"trust_remote_code": False} | where
        self.size = size  # the model's, which may be padded beyond the tokenizer's
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
        if chat_template is not None:
            self.tokenizer.chat_template = chat_template
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        self.longest_token = max(map(len, self._backend.get_vocab()))

        try:
            declared = transformers.GenerationConfig.from_pretrained(source, revision=where.get("revision"))
        except OSError:
            declared = transformers.GenerationConfig.from_model_config(
                transformers.AutoConfig.from_pretrained(source, **where)
            )
        ends = self.tokenizer.eos_token_id if declared.eos_token_id is None else declared.eos_token_id
        self.end_tokens = frozenset(
            token for token in (ends if isinstance(ends, list) else [ends]) if token is not None and token < size
        )
        # What an empty prompt starts from.
        self.start_token: int = next(
            token for token in (self.tokenizer.bos_token_id, *self.end_tokens, 0) if token is not None and token < size
        )

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call is the one that releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def token_named(self, name: str) -> int | None:
        return self._backend.token_to_id(name)

    def piece(self, token: int) -> bytes:
        """The bytes of one token, which may be part of a character."""
        name = self._backend.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if isinstance(self._backend.decoder, decoders.ByteLevel):
            return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()

    def render(self, chat: Chat) -> str:
        if not self.tokenizer.chat_template:
            raise ParleyError(
                Code.INVALID_REQUEST, "This model has no chat template: set `chat_template` in its configuration."
            )
        # Not `apply_chat_template`, whose own arguments (a template's source among them) a request must not reach.
        variables = {**self.tokenizer.special_tokens_map, "add_generation_prompt": True, **chat.template_kwargs}
        try:
            rendered, _ = transformers.utils.chat_template_utils.render_jinja_template(
                conversations=[chat.messages],
                tools=chat.tools,
                chat_template=self.tokenizer.get_chat_template(tools=chat.tools),
                return_assistant_tokens_mask=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way on what it is given
            raise ParleyError(Code.INVALID_REQUEST, f"The chat template refused the request: {error}") from None
        return rendered[0]
