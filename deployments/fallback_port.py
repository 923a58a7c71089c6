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
    saved = ray_compat.recall(SAVED_AS)
    holder = (_hold_again(int(saved)) if saved else None) or _hold_new()
    _held.append(holder)
    _, port = holder.getsockname()
    ray_compat.remember(SAVED_AS, str(port))
    return port


def _hold_new() -> socket.socket:
    """It takes no connections. The proxy can bind its port too, and the system hands that to nobody else."""
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # only now, or the port might be another's shared one
    return holder


def _hold_again(port: int) -> socket.socket | None:
    """None if the head has moved to a node where the port is taken."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        holder.bind(("", port))
    except OSError:
        holder.close()
        return None
    return holder
