"""Everything that Parley patches or calls in Ray's private parts, which is why Ray's version is pinned.

Each function here only connects to Ray: what to do there is decided by its caller. Importing this package checks that
those parts, and the few of uvicorn's that Parley changes, still have the shape that `expected.py` lists.
"""

import asyncio
import inspect
import logging
import pkgutil
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError

from parley.deployments import variables
from parley.deployments.ray_compat import expected
from parley.engines.types import SetupError


def _changed(what: str) -> SetupError:
    return SetupError(
        f"Parley cannot run on Ray {ray.__version__} with uvicorn {version('uvicorn')}: {what} has changed. "
        "Install the versions that parley-serve requires; `pip check` names them."
    )


try:
    from ray._common.usage import usage_lib
    from ray._private import node, ray_constants, services
    from ray._private.authentication import http_token_authentication
    from ray.serve._private import api, application_state, deployment_state, haproxy, proxy_state, replica
    from ray.serve._private.haproxy_templates import HAPROXY_CONFIG_TEMPLATE
    from ray.serve._private.storage.kv_store import RayInternalKVStore
    from ray.serve.context import _get_global_client, _get_serve_request_context
except ImportError as error:
    raise _changed(error.name or "a module") from error

# The lines of Serve's template for HAProxy that `haproxy.py` replaces or adds to.
HAPROXY_LOG_TARGET = "    log {{ config.log_target }} local0 info\n"
HAPROXY_LOG_FORMAT = "    option httplog\n"
HAPROXY_ADMIN_MODE = " mode 666 level admin "
HAPROXY_SPLICING = "    option splice-request\n    option splice-response\n"
HAPROXY_HEALTH_CHECKS = "    option log-health-checks\n"
HAPROXY_FRONTEND = "frontend http_frontend\n"
HAPROXY_DEFAULT_BACKEND = "\nbackend default_backend\n"
_TEMPLATE_LINES = (
    HAPROXY_LOG_TARGET,
    HAPROXY_LOG_FORMAT,
    HAPROXY_ADMIN_MODE,
    HAPROXY_SPLICING,
    HAPROXY_HEALTH_CHECKS,
    HAPROXY_FRONTEND,
    HAPROXY_DEFAULT_BACKEND,
)
_ARGUMENTS_LOG_LINE = "Importing application"


def _check() -> None:
    """A patch to a name that Ray no longer uses would do nothing, in silence, and some of ours guard secrets."""
    for name, parameters in expected.NAMES.items():
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise _changed(name) from None
        first = parameters.split()
        if first and list(inspect.signature(found).parameters)[: len(first)] != first:
            raise _changed(name)
    for name, attribute in expected.ATTRIBUTES.items():
        if attribute not in pkgutil.resolve_name(name).__code__.co_names:
            raise _changed(f"{attribute} in {name}")
    for line in _TEMPLATE_LINES:
        if HAPROXY_CONFIG_TEMPLATE.count(line) != 1:
            raise _changed(f"the line {line.strip()!r} of Serve's template for HAProxy")
    if variables.HOOK not in vars(ray_constants).values():
        raise _changed(f"the variable {variables.HOOK}")
    builder = inspect.unwrap(application_state.build_serve_application._function)
    if not any(str(constant).startswith(_ARGUMENTS_LOG_LINE) for constant in builder.__code__.co_consts):
        raise _changed("the line with which Serve logs an application's `args`")


_check()


# In any of Ray's processes


def hide_arguments(record: logging.LogRecord) -> bool:
    """A filter for Serve's log, which gets an application's `args`, API keys included, before our code sees them."""
    return not str(record.msg).startswith(_ARGUMENTS_LOG_LINE)


# In Serve's controller


def adjust_runtime_envs(adjust: Callable[[dict[str, Any], str | None], dict[str, Any]]) -> None:
    """`adjust` gets each configured application's `runtime_env` and `import_path`, and returns the one to use.

    It also gets that of each replica and deployment actor, with no path, since `serve.run` deploys with no such entry.
    """
    apply_config = application_state.ApplicationState.apply_app_config
    start_replica = deployment_state.ActorReplicaWrapper.start
    start_actor = deployment_state.DeploymentActorWrapper.start

    def apply_adjusted_config(self: Any, config: Any, *arguments: Any, **options: Any) -> Any:
        adjusted = config.model_copy(update={"runtime_env": adjust(config.runtime_env, config.import_path)})
        return apply_config(self, adjusted, *arguments, **options)

    def start_adjusted_replica(self: Any, *arguments: Any, **options: Any) -> Any:
        request = start_replica(self, *arguments, **options)
        request.actor_options["runtime_env"] = adjust(request.actor_options.get("runtime_env") or {}, None)
        return request

    def start_adjusted_actor(self: Any, deployment_runtime_env: dict[str, Any] | None = None) -> Any:
        return start_actor(self, adjust(deployment_runtime_env or {}, None))

    application_state.ApplicationState.apply_app_config = apply_adjusted_config
    deployment_state.ActorReplicaWrapper.start = start_adjusted_replica
    deployment_state.DeploymentActorWrapper.start = start_adjusted_actor


def before_overrides_apply(check: Callable[[dict[str, Any]], None]) -> None:
    """`check` gets an application's entry whenever its `deployments` are applied. If it raises, the update fails."""
    override = application_state.override_deployment_info

    def checked(deployment_infos: Any, override_config: Any, *arguments: Any, **options: Any) -> Any:
        if override_config is not None:
            check(override_config.model_dump(exclude_unset=True))
        return override(deployment_infos, override_config, *arguments, **options)

    application_state.override_deployment_info = checked


def version_deployments_by(keyword: str) -> None:
    """A deployment that is bound with this keyword keeps its replicas for as long as the value stays the same."""
    override = application_state.override_deployment_info

    def versioned(*arguments: Any, **options: Any) -> Any:
        infos = override(*arguments, **options)
        for info in infos.values():
            if keyword.encode() in (info.replica_config.serialized_init_kwargs or b""):  # others' may not unpickle here
                info.version = info.replica_config.init_kwargs[keyword]
        return infos

    application_state.override_deployment_info = versioned


def stop_proxies_last() -> None:
    """Serve would stop them before the replicas, and cut off the replies that are passing through.

    It calls the two `shutdown` methods, the deployments' first, again and again until all is down.
    """
    stop_deployments = deployment_state.DeploymentStateManager.shutdown
    stop_proxies = proxy_state.ProxyStateManager.shutdown
    deployments_are_down = False

    def stop_deployments_and_check(self: Any) -> None:
        nonlocal deployments_are_down
        stop_deployments(self)
        deployments_are_down = self.is_ready_for_shutdown()

    def stop_proxies_after_them(self: Any) -> None:
        if deployments_are_down:
            stop_proxies(self)

    deployment_state.DeploymentStateManager.shutdown = stop_deployments_and_check
    proxy_state.ProxyStateManager.shutdown = stop_proxies_after_them


def set_proxy_check(name: str, seconds: float) -> None:
    """Sets a period or a timeout of the controller's checks on its proxies."""
    setattr(proxy_state, name, seconds)


def choose_fallback_port(choose: Callable[[], int]) -> None:
    """`choose` is called once, as a controller in HAProxy mode starts."""
    create = proxy_state.ProxyStateManager.__init__

    def create_and_choose(self: Any, *arguments: Any, **options: Any) -> None:
        create(self, *arguments, **options)
        if self._running_native_proxies:
            proxy_state.RAY_SERVE_FALLBACK_PROXY_HTTP_PORT = choose()

    proxy_state.ProxyStateManager.__init__ = create_and_choose


def remember(key: str, text: str) -> None:
    """In the store that has Serve's own checkpoints, which outlives a controller."""
    RayInternalKVStore().put(key, text.encode())


def recall(key: str) -> str:
    return (RayInternalKVStore().get(key) or b"").decode()


# In the actor that runs HAProxy


class HAProxy(haproxy.HAProxyApi):
    """Serve's handle on the HAProxy process, with public names for the private members that a subclass needs."""

    _proc: asyncio.subprocess.Process

    @property
    def process(self) -> asyncio.subprocess.Process:
        return self._proc

    def is_alive(self) -> bool:
        return self._is_running()

    async def launch(self) -> None:
        """Starts a process on the configuration file as it stands."""
        self._proc = await self._start_and_wait_for_haproxy()

    async def hand_over(self) -> None:
        """Starts a process that takes over from the running one. Serve does so after each change of the routes."""
        await super()._graceful_reload()

    async def _graceful_reload(self) -> None:
        await self.hand_over()


def start_metrics_server(port: int, app: Any, **options: Any) -> Any:
    return http_token_authentication.start_metrics_wsgi_server(port, app, **options)


def use_haproxy(handle: type[HAProxy], replacements: dict[str, str], serve_metrics: Callable[..., Any]) -> None:
    """`replacements` maps the `HAPROXY_*` lines above to the text that takes their place.

    `serve_metrics` is called in place of `start_metrics_server`.
    """
    template = HAPROXY_CONFIG_TEMPLATE
    for old, new in replacements.items():
        template = template.replace(old, new)
    haproxy.HAPROXY_CONFIG_TEMPLATE = template
    haproxy.HAProxyApi = handle
    haproxy.start_metrics_wsgi_server = serve_metrics


# In a replica


def around_replica_shutdown(context: Callable[[], AbstractContextManager[None]]) -> None:
    """The context is entered as Serve begins to drain this replica, perhaps on another thread, and left at the end."""
    shut_down = replica.Replica.perform_graceful_shutdown

    async def shut_down_in_context(self: Any) -> None:
        with context():
            await shut_down(self)

    replica.Replica.perform_graceful_shutdown = shut_down_in_context


def before_direct_requests(answers: Callable[[Any, Any, Any], Awaitable[bool]]) -> None:
    """`answers` gets each ASGI call from HAProxy first, if Serve takes them on this loop. If True, Serve never does."""
    attend = replica.Replica._direct_ingress_asgi
    loop = asyncio.get_running_loop()

    async def attend_unless_answered(self: Any, scope: Any, receive: Any, send: Any) -> None:
        root_path = scope.get("root_path", "") + (self._route_prefix or "").rstrip("/")
        if self._event_loop is not loop or not await answers(scope | {"root_path": root_path}, receive, send):
            await attend(self, scope, receive, send)

    replica.Replica._direct_ingress_asgi = attend_unless_answered


def request_id() -> str:
    """Serve's, of the call that this task answers. A handle passes on that of its caller's HTTP request."""
    return _get_serve_request_context().request_id


def broadcast(handle: Any, method: str) -> Awaitable[list[Any]]:
    """Calls every replica. Each result has a `get_async()` of its own, where the public way waits for them all."""
    return handle.broadcast(method)._fetch_replica_results_async()


ONGOING_REQUESTS = replica.RUNNING_REQUESTS_KEY  # the one of a replica's autoscaling stats that Serve's policy reads
NO_SUCH_METHOD = "that does not exist. Available methods"  # in Serve's error


def running_replicas(handle: Any) -> list[str]:
    """The IDs of those that an initialised handle routes to. The controller keeps it told, so this makes no call."""
    router = handle._router._asyncio_router._request_router
    return [each.unique_id for each in list(router.curr_replicas)] if router else []


def newest_init_args(deployment: str, application: str) -> tuple[Any, ...]:
    """The arguments with which Serve would start a replica of this deployment now. It blocks."""
    info, _route = _get_global_client().get_deployment_info(deployment, application)
    return info.replica_config.init_args


# In an application's builder


@dataclass(frozen=True)
class RunningServe:
    """What Serve's controller was given."""

    http_options: dict[str, Any]
    grpc_options: Any
    applications: list[dict[str, Any]]  # their entries in the configuration
    uses_haproxy: bool
    haproxy_is_ours: bool  # whether `use_haproxy` has run there


def cluster_is_private() -> bool:
    """Whether a program started it for itself, as `parley serve` does, and `serve run` where none is running."""
    return usage_lib.is_ray_init_cluster(ray._private.worker.global_worker.gcs_client)


def running_serve() -> RunningServe | None:
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return None

    def inspect_haproxy(_controller: Any) -> tuple[bool, str]:
        """A nested function travels as code, so the controller needs no Parley to run it."""
        from ray.serve._private import controller, haproxy

        return controller.RAY_SERVE_ENABLE_HA_PROXY, haproxy.HAProxyApi.__module__

    actor = client._controller
    uses_haproxy, haproxy_module = ray.get(actor.__ray_call__.remote(inspect_haproxy))
    configs = ray.get(actor.get_app_configs.remote())
    return RunningServe(
        http_options=client.http_config.model_dump(),
        grpc_options=ray.get(actor.get_grpc_config.remote()),
        applications=[config.model_dump(exclude_unset=True) for config in configs.values()],
        uses_haproxy=uses_haproxy,
        haproxy_is_ours=haproxy_module.startswith("parley."),
    )


# In `parley serve`


def leave_out_dashboard_and_autoscaler() -> None:
    """`ray.init` starts a process for each, even with no dashboard to serve and no nodes to add."""
    services.start_api_server = lambda *_arguments, **_options: ("", None)  # no address, and no process
    node.Node.start_monitor = lambda _node: None


def deploy(config: Any, proxy_timeout: float) -> None:
    """Starts Serve and submits a `ServeDeploySchema`, as `serve run` does. It does not wait for the applications."""
    api.HTTP_PROXY_TIMEOUT = proxy_timeout
    client = api.serve_start(
        http_options=config.http_options.model_dump(),
        grpc_options=config.grpc_options.model_dump(),
        proxy_location=config.proxy_location,
        controller_options=config.controller_options,
        global_tracing_config=config.tracing_config,
    )
    client.deploy_apps(config, _blocking=False)


def check_controller() -> None:
    """Raises if Ray has gone. It is far cheaper than `serve.status()`, which pickles each deployment's router anew."""
    ray.get(_get_global_client()._controller.check_alive.remote())


def is_rolled_out(application: str) -> bool:
    """Whether the replicas of its newest configuration all run, and no others take new work."""

    def inspect_replicas(controller: Any) -> bool:
        """A nested function travels as code."""
        from ray.serve._private.common import DeploymentID, ReplicaState

        infos = controller.application_state_manager._application_states[application]._target_state.deployment_infos
        states = controller.deployment_state_manager._deployment_states
        for name, info in (infos or {}).items():
            state = states.get(DeploymentID(name, application))
            target = state and state._target_state
            if not target or target.info.version != info.version:
                return False
            new = state._replicas.count(version=target.version, states=[ReplicaState.RUNNING])
            if new < target.target_num_replicas or new < state._replicas.count(states=[ReplicaState.RUNNING]):
                return False
        return infos is not None

    return ray.get(_get_global_client()._controller.__ray_call__.remote(inspect_replicas))


def node_is_draining(timeout: float) -> bool:
    """This process's node. False also while the control store is away."""
    try:
        draining = ray._private.worker.global_worker.gcs_client.get_draining_nodes(timeout=timeout)
    except RayError:
        return False
    return ray.get_runtime_context().get_node_id() in draining
