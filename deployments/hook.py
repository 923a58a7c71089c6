"""The hook that runs as Serve's controller, its proxies and Parley's replicas start."""

import logging
import resource
import warnings
from contextlib import suppress

from parley.deployments import variables

MAX_FILES = 1 << 18


def prepare() -> None:
    """Sets Serve's options that the configuration leaves out, and does what Serve has no option for."""
    variables.set_serve_defaults()

    # Only now, because these import Serve.
    from parley.deployments import ray_compat
    from parley.deployments.config.serve_options import check_overrides_in_updates
    from parley.deployments.controller_pace import let_controller_rest
    from parley.deployments.fallback_port import give_fallback_proxy_its_own_port
    from parley.deployments.haproxy import configure_haproxy
    from parley.deployments.http_server import configure_uvicorn
    from parley.deployments.inheritance import keep_hook_from_other_applications
    from parley.deployments.proxies import tell_slow_proxies_from_dead

    logging.getLogger("ray.serve").addFilter(ray_compat.hide_arguments)
    warnings.filterwarnings("ignore", module="ray.runtime_context")  # Ray calls a method that it has deprecated
    _allow_many_files()
    ray_compat.stop_proxies_last()
    tell_slow_proxies_from_dead()
    give_fallback_proxy_its_own_port()
    let_controller_rest()
    configure_haproxy()
    configure_uvicorn()
    check_overrides_in_updates()
    ray_compat.version_deployments_by("parley_fingerprint")  # a keyword of `Worker`
    keep_hook_from_other_applications()


def _allow_many_files() -> None:
    """Each connection takes one, and `ray start` keeps its shell's soft limit, which is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, MAX_FILES)
    with suppress(ValueError, OSError):  # macOS allows fewer than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
