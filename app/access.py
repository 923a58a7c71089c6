"""Who may ask: API keys, and the origins of web pages."""

import hmac
from urllib.parse import urlsplit

from app.metrics import Metrics
from app.settings import Settings, is_loopback, tenant_of
from app.validation import shown
from engines.types import Code, ParleyError

SCHEMES = "bearer", "token"


class Access:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._refusals = metrics.refusals
        self._tenants = [key.tenant for key in settings.api_keys]
        self._origins = settings.allowed_origins
        # Any site can point a name of its own at 127.0.0.1, so without keys a page's own origin proves nothing.
        self._trusts_any_name = bool(self._tenants) or settings.allow_anonymous

    def tenant(self, authorization: str) -> str:
        """Whose request this is. Without keys, all are one tenant's."""
        if not self._tenants:
            return ""
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() not in SCHEMES or not key:
            raise self.refusal(Code.UNAUTHENTICATED, "An API key is needed: send `Authorization: Bearer KEY`.")
        given = tenant_of(key.strip())
        if not sum(hmac.compare_digest(given, known) for known in self._tenants):
            raise self.refusal(Code.UNAUTHENTICATED, "The API key is not one of this server's.")
        return given

    def check_origin(self, origin: str | None, host: str) -> None:
        """Browsers send `Origin`, and pages cannot change it. Most other clients send none."""
        if origin is None or "*" in self._origins or origin.lower() in self._origins or self._is_own(origin, host):
            return
        raise self.refusal(
            Code.FORBIDDEN, f"Pages from {shown(origin)} may not use this server: see `allowed_origins`."
        )

    def refusal(self, code: Code, message: str) -> ParleyError:
        self._refusals.labels("", code).inc()
        return ParleyError(code, message)

    def _is_own(self, origin: str, host: str) -> bool:
        try:
            parts = urlsplit(origin.lower())
        except ValueError:
            return False
        return bool(host) and parts.netloc == host.lower() and (self._trusts_any_name or is_loopback(parts.hostname))
