"""Where the directory lives: in an actor that any ingress makes if it is missing, and that leaves after the last one.

It is not one of Serve's deployment actors, because those belong to one version of the configuration, and the old and
the new ingresses of an update must share it.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate

import ray
from ray.exceptions import RayActorError

from parley.deployments import ray_compat
from parley.deployments.directory import version
from parley.deployments.directory.calls import A, P
from parley.deployments.directory.server import Directory
from parley.deployments.link.wire import Grant

logger = logging.getLogger("parley")

ABANDONED_SECONDS = 120
WATCH_SECONDS = 5


class DirectoryActor(Directory):
    def __init__(self) -> None:
        super().__init__()
        self._last_heartbeat = time.monotonic()
        threading.Thread(target=self._leave_in_time, daemon=True).start()

    def heartbeat(self, ingress: Grant) -> list[Grant]:
        self._last_heartbeat = time.monotonic()
        return super().heartbeat(ingress)

    def _leave_in_time(self) -> None:
        """When no ingress is left, or when its node drains, which ends only once the node holds no actor."""
        while time.monotonic() < self._last_heartbeat + ABANDONED_SECONDS:
            if ray_compat.node_is_draining(timeout=WATCH_SECONDS):
                break
            time.sleep(WATCH_SECONDS)
        os._exit(0)


class ActorTransport:
    """Carries calls to the actor. After its death, the next call finds or makes another."""

    def __init__(self, application: str) -> None:
        self._name = version.actor_name(application)
        self._actor: Any = None
        for refusal in version.refusals(application, ray.util.list_named_actors()):
            logger.warning("%s", refusal)

    def __call__(
        self, method: Callable[Concatenate[Directory, P], A], /, *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[A]:
        if self._actor is None:
            self._actor = self._find_or_make_actor()
        actor = self._actor

        def notice_death(answer: asyncio.Future[A]) -> None:
            if not answer.cancelled() and isinstance(answer.exception(), RayActorError) and self._actor is actor:
                self._actor = None

        remote_method = getattr(actor, method.__name__)
        answer = asyncio.ensure_future(remote_method.remote(*args, **kwargs))
        answer.add_done_callback(notice_death)
        return answer

    def _find_or_make_actor(self) -> Any:
        options = {"name": self._name, "lifetime": "detached", "get_if_exists": True, "num_cpus": 0}
        # Ray would record each call, heartbeats too, and send the records to its control store.
        return ray.remote(DirectoryActor).options(enable_task_events=False, **options).remote()
