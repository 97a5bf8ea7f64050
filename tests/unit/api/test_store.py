import random
from types import SimpleNamespace

import pytest

from webhook.api.meta import ObjectRef
from webhook.api.store import Store

OWNERS = [ObjectRef("ReplicaSet", "shop", name) for name in ("web", "db")]


@pytest.mark.parametrize("name_count", [3, 100])
def test_store_indexes_by_owner_when_values_are_added_updated_and_removed(name_count):
    rng, store, expected = random.Random(name_count), Store(), {}
    names = [f"pod-{index}" for index in range(name_count)]
    changes = [(rng.choice(names), rng.choice([*OWNERS, None])) for _ in range(500)]
    for serial, (name, owner) in enumerate(changes + [(name, None) for name in names]):
        value = owner and SimpleNamespace(owner=owner, serial=serial)
        assert store.put(("shop", name), value) is expected.pop(name, None)
        expected |= {name: value} if value else {}
        assert set(store.list_owners()) == {member.owner for member in expected.values()}
        for queried_owner in OWNERS:
            members = [member for member in expected.values() if member.owner == queried_owner]
            assert store.list_by_owner(queried_owner) == members
            assert store.count_by_owner(queried_owner) == len(members)
    assert store.list_namespaces() == []
