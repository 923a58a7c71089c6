"""Which worker Serve offers a lease to."""

import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class RoomFirst(RequestRouter):
    """Serve takes the least loaded of these. Its load mixes requests with sequences, so that one may be full."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request
        pending_request.routing_context.should_backoff = True  # or Serve spins while there is none
        (ask,) = pending_request.args
        alive = [each for each in candidate_replicas if each.replica_id.unique_id not in ask.given_up]
        chosen = [each for each in alive if each.replica_id.unique_id not in ask.refused_by] or alive
        return [random.sample(chosen, len(chosen))]
