"""A model's tokenizer, and its end tokens."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.integrations.mistral import convert_tekken_tokenizer

from parley.engines.runtime.token_bytes import is_byte_level, token_bytes
from parley.engines.types import Code, ParleyError


class Vocabulary:
    """Safe to use from several threads."""

    def __init__(self, source: Path | str, size: int, chat_template: str | None = None, **where: Any) -> None:
        """`where` may have a `revision`, and `trust_remote_code`."""
        where = {"trust_remote_code": False} | where
        self.size = size  # the model's, which may be padded beyond the tokenizer's
        self.tokenizer = _load_tokenizer(source, where)
        if chat_template is not None:
            self.tokenizer.chat_template = chat_template
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._byte_level = is_byte_level(self.tokenizer)
        self.added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self.added.items() if added.special)
        self.max_token_characters = max(map(len, self._backend.get_vocab()))

        ends = {self.tokenizer.eos_token_id, *_declared_ends(source, where.get("revision"))}
        self.end_tokens = frozenset(token for token in ends if token is not None and 0 <= token < size)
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
        if token in self.added:
            return name.encode()
        return token_bytes(name, self._byte_level)

    def checked(self, tokens: list[int], what: str) -> list[int]:
        """`tokens`, if the model has them all. `what` names them in the refusal."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise ParleyError(
                    Code.INVALID_REQUEST,
                    f"{what} names token {token}, and this model's tokens are 0 to {self.size - 1}.",
                )
        return tokens


def learnt_tokens(folder: Path) -> dict[str, int]:
    """A model's tokens, without the added ones, which differ between the sizes of one family."""
    return _load_tokenizer(folder, {"trust_remote_code": False}).backend_tokenizer.get_vocab(with_added_tokens=False)


def _load_tokenizer(source: Path | str, where: dict[str, Any]) -> Any:
    # Mistral's own tokenizer class, which vLLM installs, has no `backend_tokenizer`.
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, mistral_format=False, **where)
    file = str(tokenizer.init_kwargs.get("vocab_file"))
    if tokenizer.bos_token is None and Path(file).name == "tekken.json":
        # From that file alone it names no tokens, so prompts and chats would lack their `<s>` and `</s>`.
        tokenizer = convert_tekken_tokenizer(file, tokenizer.chat_template)
        tokenizer.add_bos_token = True
    return tokenizer


def _declared_ends(source: Path | str, revision: str | None) -> list[int | None]:
    """From the files as they are written: a configuration class fills gaps with the ids of another vocabulary."""
    config, _ = transformers.PreTrainedConfig.get_config_dict(source, revision=revision)
    declared = [config.get("eos_token_id"), (config.get("text_config") or {}).get("eos_token_id")]
    with suppress(OSError):
        declared.append(transformers.GenerationConfig.from_pretrained(source, revision=revision).eos_token_id)
    return [token for ends in declared for token in (ends if isinstance(ends, list) else [ends])]
