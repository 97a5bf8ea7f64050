"""The direct reads of the snapshot cache."""

import asyncio
import time

import pytest

from webhook.api.meta import ObjectRef
from webhook.cluster import cache
from webhook.cluster.informer_factory import InformerFactory


@pytest.mark.parametrize("kind", ["Pod", "PersistentVolumeClaim", "PersistentVolume"])
def test_owner_is_read_when_reads_of_pods_or_volumes_are_rate_limited(kind, monkeypatch):
    async def fetch_by_ref(client, ref):
        return ref.name

    async def read_objects():
        snapshot_cache = cache.SnapshotCache(None, InformerFactory(None))
        refs = [*(ObjectRef(kind, "a", str(index)) for index in range(2000)), owner]
        return await snapshot_cache.fetch_missing_objects(snapshot_cache.snapshot, refs, time.monotonic() + 60)

    owner = ObjectRef("ReplicaSet", "b", "web")
    monkeypatch.setattr(cache, "fetch_by_ref", fetch_by_ref)
    objects = asyncio.run(read_objects()).objects
    assert objects.get(owner) == "web"
    assert len(objects) < 2000
