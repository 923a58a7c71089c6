"""Divides something limited among the API keys, so that no key can take all of it."""

from collections import Counter
from collections.abc import Collection

RESERVED = 0.25  # of the capacity, in equal parts for the keys. The rest goes to whoever asks first.


def kept_from_background(places: int) -> int:
    """How many of them are only for work that somebody waits for: a quarter, and one even of two."""
    return (places + 2) // 4


class Shares:
    """What each tenant holds of `capacity` places or bytes. A lone tenant may hold it all."""

    def __init__(self, capacity: int, tenants: Collection[str]) -> None:
        self.capacity = capacity
        self.used = 0
        self._held = Counter[str]()
        self._tenant_count = 0
        self._reserve = 0
        self._unused_reserves = 0
        self.divide_among(len(tenants))

    def divide_among(self, tenant_count: int) -> None:
        """What the tenants hold already stays theirs."""
        if tenant_count == self._tenant_count:
            return
        self._tenant_count = tenant_count
        self._reserve = max(1, int(RESERVED * self.capacity) // tenant_count) if tenant_count > 1 else 0
        used_reserves = sum(min(held, self._reserve) for held in self._held.values())
        self._unused_reserves = self._reserve * tenant_count - used_reserves

    def allows(self, tenant: str, amount: int = 1, headroom: int = 0) -> bool:
        """Whether the tenant may take `amount` more, and still leave `headroom` free."""
        left = self.capacity - headroom - self.used - amount
        own_reserve = self._unused_reserve(tenant)
        if amount <= own_reserve:
            return left >= 0
        # With more keys than places, the reserves would leave nothing to share.
        kept_for_others = min(max(0, self._unused_reserves - own_reserve), self.capacity // 2)
        return left >= kept_for_others

    def take(self, tenant: str, amount: int = 1) -> None:
        """Takes it without a check: ask `allows` first."""
        self._unused_reserves -= self._unused_reserve(tenant)
        self._held[tenant] += amount
        self.used += amount
        self._unused_reserves += self._unused_reserve(tenant)

    def give_back(self, tenant: str, amount: int = 1) -> None:
        self.take(tenant, -amount)

    def refusal(self, limit: str) -> str:
        """Why there is no place for one more."""
        if self.used >= self.capacity:
            return f"The server is at its limit of {limit}."
        return f"This key has its whole share of the server's limit of {limit}: the rest is kept for other keys."

    def _unused_reserve(self, tenant: str) -> int:
        return max(0, self._reserve - self._held[tenant])
