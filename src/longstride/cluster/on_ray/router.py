"""Makes Serve deliver a call to the replica that the front chose.

Serve pickles this module by value, so it must hold no state.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from longstride.cluster.on_ray.fleet import register

_TRIES = 4  # Serve gives a replica 0.1 s to say that it has room, and twice as long at each further try


class AddressRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, **kwargs: object) -> None:
        register(self)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Picks the addressee. A router cannot fail a call, so if it is away another gets it and refuses."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        addressee = [one for one in candidate_replicas if one.replica_id.unique_id == pending_request.args[0]]
        return [*[addressee] * _TRIES, candidate_replicas]
