"""Parley's hook, on a controller that is held up as on a busy machine, at the worst moment.

It has told a replica to stop, and has not yet told the ingresses of the next one.
"""

import time

from parley import processes

DELAY_SECONDS = 1.5


def prepare():
    processes.prepare()
    from ray.serve._private.deployment_state import ActorReplicaWrapper  # only now, since it reads what the hook sets

    stop = ActorReplicaWrapper.graceful_stop

    def stop_and_stall(self, *arguments, **options):
        timeout = stop(self, *arguments, **options)
        time.sleep(DELAY_SECONDS)
        return timeout

    ActorReplicaWrapper.graceful_stop = stop_and_stall
