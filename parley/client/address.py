"""Where a server is, and the key to it."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode, urlsplit

from parley.client.errors import ClientError

DEFAULT_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    key: str | None = field(default=None, repr=False)

    @classmethod
    def read(cls, url: str | None, key: str | None) -> "Address":
        """What is not given comes from the environment."""
        url = url or os.environ.get("PARLEY_URL") or DEFAULT_URL
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
                raise ValueError
            parts.hostname.encode("idna")
        except ValueError:
            raise ClientError("invalid_request", f"{url!r} is not a server's URL, such as {DEFAULT_URL}.") from None
        return cls(parts.geturl().rstrip("/"), checked_key(key or os.environ.get("PARLEY_API_KEY", "")))

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    @property
    def local(self) -> bool:
        """A proxy from the environment would look for this server on its own machine."""
        return bool(re.fullmatch(r"localhost|::1|(127|0)(\.\d+){3}", urlsplit(self.url).hostname or ""))

    def stream_url(self, model: str, query: dict[str, object]) -> str:
        given = {name: value for name, value in query.items() if value is not None}
        encoded = urlencode(given, doseq=True, errors="replace")
        return f"{self.url.replace('http', 'ws', 1)}{model_path(model)}/stream?{encoded}"


def checked_key(key: str) -> str | None:
    if not re.fullmatch(r"[!-~]*", key.strip()):
        raise ClientError("unauthenticated", "The API key should be ASCII characters with no spaces.")
    return key.strip() or None


def model_path(model: str) -> str:
    return f"/v2/models/{quote(model, errors='replace')}"
