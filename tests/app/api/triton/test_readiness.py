"""gRPC's readiness is HTTP's."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from parley.app.api.triton.service import Service
from parley.app.settings import Settings


@pytest.mark.parametrize("removed", [True, False])
def test_a_model_that_an_update_has_removed_is_not_missed(removed):
    settings = Settings.read({"models": {"llm": {"task": "generate", "source": "some/model"}}})
    workers = SimpleNamespace(status=AsyncMock(return_value=[]), is_removed=AsyncMock(return_value=removed))
    service = Service(settings, workers, jobs=Mock(), directory=Mock(), sequences=Mock())
    assert asyncio.run(service.ready()) is removed
    assert not asyncio.run(service.ready("llm"))
