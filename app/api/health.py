"""Whether the server is up, and what it holds."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, create_model

from parley.app.backend import Workers, answering, is_ready
from parley.app.options.validation import check_version
from parley.app.settings import Settings
from parley.app.tasks import TASKS
from parley.engines.types import Load, WorkerStatus

# The replies of `/v2/status` have a count for each task, such as `requests`.
_JOB_COUNTS: dict[str, Any] = {task.jobs_name: int for task in TASKS.values()}
WorkerReply = create_model(
    "WorkerStatus",
    name=str,
    device=str,
    models=dict[str, str],
    **_JOB_COUNTS,
    kv_blocks_in_use=int,
    loads=(dict[str, Load], Field(default_factory=dict)),
    busy_seconds=(float, 0.0),
    pool=(str, "default"),
    node=(str, ""),
    gpus=(list[str], Field(default_factory=list)),
)
StatusReply = create_model(
    "Status",
    __doc__="Over the whole deployment. All the counts are 0 at rest.",
    **_JOB_COUNTS,
    kv_blocks_in_use=int,
    workers=list[WorkerReply],
)


def routes(settings: Settings, workers: Workers) -> APIRouter:
    router = APIRouter(tags=["Health"])
    not_ready: dict[int | str, dict[str, str]] = {400: {"description": "Not ready"}}  # 400 is KServe's choice
    unknown: dict[int | str, dict[str, str]] = {404: {"description": "No such model"}}

    @router.get("/v2/health/live", response_class=Response)
    async def live() -> Response:
        return Response()

    @router.get("/v2/health/ready", response_class=Response, responses=not_ready)
    async def ready() -> Response:
        """200 once every model answers."""
        return Response(status_code=200 if await is_ready(settings.models.keys(), workers) else 400)

    @router.get("/v2/models/{model:path}/ready", response_class=Response, responses=not_ready | unknown)
    @router.get("/v2/models/{model:path}/versions/{version}/ready", include_in_schema=False)
    async def model_ready(model: str, http: Request) -> Response:
        name = settings.find(model)
        check_version(model, http.path_params.get("version"))
        return Response(status_code=200 if await answering({name}, workers) else 400)

    @router.get("/v2/status", response_model=StatusReply)
    async def status() -> dict[str, Any]:
        replies = [_worker_reply(worker) for worker in await workers.status()]
        totals = {name: sum(reply[name] for reply in replies) for name in (*_JOB_COUNTS, "kv_blocks_in_use")}
        return totals | {"workers": replies}

    return router


def _worker_reply(worker: WorkerStatus) -> dict[str, Any]:
    return asdict(worker) | {name: worker.jobs.get(name, 0) for name in _JOB_COUNTS}
