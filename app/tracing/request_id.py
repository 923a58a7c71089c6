"""The ID that a client gives its request. Serve's proxies import this, so it imports nothing heavy."""

import string
from urllib.parse import quote

REQUEST_ID = "x-request-id"
MAX_ID_CHARACTERS = 128


def usable_id(given: str | bytes) -> str:
    """Cut to length, and percent-encoded where it is not printable ASCII: Serve, gRPC and httpx all fail on that."""
    escaped = quote(given[:MAX_ID_CHARACTERS], safe=string.punctuation + " ")
    return escaped[:MAX_ID_CHARACTERS].strip()
