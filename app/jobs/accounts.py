"""What each API key may ask for, and what it has used."""

import collections
import math

from parley.app.backend import Work
from parley.app.directory import Rate, Rates
from parley.app.metrics.usage import UsageMetrics
from parley.app.settings import ApiKey, Settings
from parley.app.tasks import TASKS
from parley.app.tasks.usage import RATES, Amounts, Unit
from parley.engines.types import Code, Failure, ParleyError


class Account:
    """Of one key with one model."""

    def __init__(self, key: ApiKey | None, model: str, units: list[Unit], metrics: UsageMetrics, rates: Rates) -> None:
        self._name = key.name if key else ""
        self._rates = rates
        self._series = {unit: metrics.series(unit, model, self._name) for unit in units}
        self._rate_of = {unit: rate for unit in units if key and (rate := _rate(key, unit))}

    def charge(self, unit: Unit, amount: float) -> None:
        for counter in self._series[unit]:
            counter.inc(amount)
        if unit in self._rate_of:
            self._rates.spend(self._rate_of[unit], amount)

    async def check_rates(self) -> None:
        """Raises ParleyError while the key is ahead of a rate that this model's work counts against."""
        for rate in set(self._rate_of.values()):
            if seconds := math.ceil(await self._rates.seconds_to_wait(rate)):
                limit = f"The key {self._name!r} is over its `{rate.name}` of {rate.per_minute:g}"
                raise ParleyError(Code.OVERLOADED, f"{limit}: try again in {seconds} s.", retry_seconds=seconds)


def _rate(key: ApiKey, unit: Unit) -> Rate | None:
    per_minute = getattr(key, RATES[unit]) if unit in RATES else None
    return Rate(key.tenant, RATES[unit], per_minute) if per_minute else None


class Bill:
    """What one request has used. If it takes several jobs, the later ones add only the tokens that they generate."""

    def __init__(self, account: Account | None = None) -> None:
        """Without an account, it is the server's own work."""
        self.account = account
        self.total: Amounts = collections.defaultdict(int)
        self.is_let_in = False  # a part of its request has got in, so no rate keeps the rest out
        self.jobs = 0  # that have been admitted
        self.of_latest_job: Amounts = {}

    def further(self) -> "Bill":
        """For a later job, which may run while this bill's does. They share their `total`."""
        bill = Bill(self.account)
        bill.total = self.total
        bill.jobs = self.jobs
        bill.is_let_in = self.is_let_in
        return bill

    def add_job(self) -> None:
        self.is_let_in = True
        self.jobs += 1
        self.of_latest_job = {}
        self.update({Unit.REQUESTS: 1})

    def update(self, used: Amounts) -> None:
        """With all that the latest job has used so far. Only what is new is charged."""
        for unit, amount in used.items():
            fresh = amount - self.of_latest_job.get(unit, 0)
            if fresh > 0 and (self.jobs == 1 or unit is Unit.GENERATED_TOKENS):
                self.of_latest_job[unit] = amount
                self.total[unit] += fresh
                if self.account:
                    self.account.charge(unit, fresh)


class Accounts:
    """All are opened at once, so that every counter is scraped at 0 before it first rises."""

    def __init__(self, settings: Settings, metrics: UsageMetrics, rates: Rates) -> None:
        self._keys = {key.tenant: key for key in settings.api_keys}
        self._accounts: dict[tuple[str, str], Account] = {}
        for tenant in settings.tenants or [""]:
            for model in settings.models_of(tenant):
                units = [Unit.REQUESTS, *TASKS[settings.model(model).task].units]
                self._accounts[tenant, model] = Account(self._keys.get(tenant), model, units, metrics, rates)

    def bill(self, request: Work) -> Bill:
        return Bill(self._accounts.get((request.tenant, request.model)))

    def refusal(self, request: Work) -> Failure | None:
        key = self._keys.get(request.tenant)
        if not key or (request.tenant, request.model) in self._accounts:
            return None
        allowed = ", ".join(key.models or ())
        return Failure(Code.FORBIDDEN, f"The key {key.name!r} may not use {request.model}. It may use {allowed}.")
