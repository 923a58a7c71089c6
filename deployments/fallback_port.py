"""A port of this cluster's own for Serve's fallback proxy, which gets HAProxy's requests while an ingress is replaced.

Serve gives every cluster port 8500 and lets them share it. Two servers on a machine would get each other's requests.
"""

import os
import socket

from parley.deployments import ray_compat

PORT_VARIABLE = "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT"
SHARING_VARIABLE = "SERVE_SOCKET_REUSE_PORT_ENABLED"
SAVED_AS = "parley-fallback-port"

_held: list[socket.socket] = []  # for the controller's life, or the port might be gone before the proxy binds it


def give_fallback_proxy_its_own_port() -> None:
    if PORT_VARIABLE not in os.environ and os.environ.get(SHARING_VARIABLE, "1") == "1":
        ray_compat.choose_fallback_port(_choose)


def _choose() -> int:
    """The proxy outlives a controller, so the next controller must name the same port."""
    port = int(ray_compat.recall(SAVED_AS) or _free_port())
    try:
        _hold(port)
    except OSError:  # as when the head has moved to a node where it is taken
        port = _free_port()
        _hold(port)
    ray_compat.remember(SAVED_AS, str(port))
    return port


def _free_port() -> int:
    """By a socket that does not share, or the system might offer another server's shared port."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _hold(port: int) -> None:
    """This takes no connections. The proxy can bind the port too, and the system offers it to nobody else."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(("", port))
    _held.append(holder)
