"""Tells which changes of the configuration need new workers. Serve would replace them for any change at all."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version

from parley.app.settings import Settings
from parley.app.tasks import TASKS
from parley.deployments.link.wire import LINK_VERSION
from parley.deployments.placement import Placement


def fingerprint(settings: Settings, name: str, placement: Placement) -> str:
    """Of all that a worker of this pool reads as it starts."""
    pool = settings.used_pools[name]
    parts = [
        [version("parley-serve"), LINK_VERSION],
        [asdict(spec) for spec in settings.specs(name)],
        [settings.limits.jobs(task) for task in TASKS.values()],
        [pool.device, pool.autoscale and pool.autoscale.target, placement.gpus, placement.threads],
        # These two set its time to drain. `placement.surge` would also follow the cluster's free CPUs.
        [settings.ingress.drain_seconds, pool.surge],
    ]
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:16]
