"""Who may use the server: keys and origins."""

import hashlib
import ipaddress
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr, field_validator

from parley.app.options.section import Name, Section
from parley.app.options.validation import shown
from parley.engines.types import Code, ParleyError

MIN_EXPOSED_KEY_LENGTH = 16


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def tenant_of(key: str) -> str:
    """What a key's sequences and caches go by, so that the key itself travels nowhere."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class ApiKey(Section):
    name: Name
    key: SecretStr
    max_concurrent: PositiveInt | None = None
    models: Annotated[list[Name], Field(min_length=1)] | None = None  # that it may use; by default all
    tokens_per_minute: PositiveInt | None = None
    audio_seconds_per_minute: Annotated[float, Field(ge=0.001, allow_inf_nan=False)] | None = None
    sees_all_usage: bool = False

    @field_validator("key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[!-+\--~]{1,512}", key.get_secret_value()):
            raise ValueError("should be up to 512 ASCII characters, with no spaces or commas.")
        return key

    @property
    def tenant(self) -> str:
        return tenant_of(self.key.get_secret_value())

    def at_its_limit(self) -> ParleyError:
        limit = f"{self.max_concurrent} requests and sequences at once"
        return ParleyError(Code.OVERLOADED, f"The key {self.name!r} is at its limit of {limit}.")


def _name_keys(keys: Any) -> Any:
    if not isinstance(keys, list):
        return keys
    return [
        {"name": f"key-{number}"} | (each if isinstance(each, dict) else {"key": each})
        for number, each in enumerate(keys, 1)
    ]


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise ValueError(f"{shown(text)} should be a scheme and a host, such as 'https://example.com:8443', or '*'.")
    return origin


ApiKeys = Annotated[list[ApiKey], BeforeValidator(_name_keys)]
Origin = Annotated[str, AfterValidator(_origin)]
