import asyncio
from unittest import mock

import pytest

from tests.support.fake_client import FakeApiClient
from webhook.api.annotations import MOVING_LABEL
from webhook.cluster.client import ForbiddenError, NotFoundError
from webhook.controllers.upkeep.orphans import roll_back_orphaned_moves
from webhook.sandbox import builders


def test_roll_back_orphaned_moves_tries_all_pods_before_raising_first_error(server):
    for name in ("denied", "deleted", "reattached"):
        pod = builders.build_pod(name, "shop", labels={MOVING_LABEL: "hash"})
        pod["metadata"]["ownerReferences"] = [
            {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1"}
        ]
        server.put_object(pod)
    client, names = FakeApiClient(server), []
    client.merge_patch = mock.AsyncMock(side_effect=[ForbiddenError(403, "denied"), NotFoundError(404, "deleted"), "7"])

    async def roll_back_moves():
        async for pod in roll_back_orphaned_moves(client):
            names.append(pod.name)

    with pytest.raises(ForbiddenError):
        asyncio.run(roll_back_moves())
    assert names == ["reattached"]
