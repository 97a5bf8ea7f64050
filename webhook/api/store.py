"""An in-memory store of the objects of one kind, indexed by name and by owner."""

from collections.abc import Collection, Iterable, Iterator
from typing import Generic, TypeVar

from webhook.api.meta import ObjectRef

T = TypeVar("T")
# A namespace and a name.
ObjectKey = tuple[str, str]
# An owner's names are a tuple up to this count, which takes a third of a dict's memory but is copied at each change.
_MAX_TUPLE_SIZE = 16


class Store(Generic[T]):
    """Stores values by namespace and name. A value is also indexed by its `owner`, if any, in that namespace."""

    def __init__(self) -> None:
        # Nested by namespace and name. A single dict with tuple keys takes 20 MB more at 150,000 pods.
        self._by_namespace: dict[str, dict[str, T]] = {}
        self._names_by_owner: dict[ObjectRef, tuple[str, ...] | dict[str, None]] = {}

    def __iter__(self) -> Iterator[T]:
        return (value for values_by_name in self._by_namespace.values() for value in values_by_name.values())

    def count_objects(self) -> int:
        return sum(map(len, self._by_namespace.values()))

    def list_namespaces(self) -> list[str]:
        return list(self._by_namespace)

    def list_keys_excluding(self, namespace: str, values: Iterable[T | None]) -> list[ObjectKey]:
        """Return the keys in `namespace` whose value is not in `values`, compared by identity."""
        excluded_ids = set(map(id, values))
        return [
            (namespace, name) for name, value in self._by_namespace[namespace].items() if id(value) not in excluded_ids
        ]

    def get(self, namespace: str, name: str) -> T | None:
        values_by_name = self._by_namespace.get(namespace)
        return values_by_name.get(name) if values_by_name else None

    def list_by_namespace(self, namespace: str) -> Collection[T]:
        return self._by_namespace.get(namespace, {}).values()

    def list_by_owner(self, owner: ObjectRef) -> list[T]:
        values_by_name = self._by_namespace.get(owner.namespace, {})
        return [values_by_name[name] for name in self._names_by_owner.get(owner, ())]

    def count_by_owner(self, owner: ObjectRef) -> int:
        return len(self._names_by_owner.get(owner, ()))

    def list_owners(self) -> list[ObjectRef]:
        return list(self._names_by_owner)

    def count_owners(self) -> int:
        return len(self._names_by_owner)

    def put(self, key: ObjectKey, value: T | None) -> T | None:
        """Store `value` under `key`, or remove `key` if `value` is None. Return the previous value."""
        namespace, name = key
        values_by_name = self._by_namespace.setdefault(namespace, {})
        # Removed even for an update, so that the key is the new value's string and no copy of it stays in memory.
        old_value = values_by_name.pop(name, None)
        if owner := getattr(old_value, "owner", None):
            self._remove_from_owner(owner, name)
        if value is not None:
            values_by_name[name] = value
            if owner := getattr(value, "owner", None):
                self._add_to_owner(owner, name)
        elif not values_by_name:
            del self._by_namespace[namespace]
        return old_value

    def clear(self) -> None:
        self._by_namespace.clear()
        self._names_by_owner.clear()

    def _add_to_owner(self, owner: ObjectRef, name: str) -> None:
        names = self._names_by_owner.get(owner, ())
        if isinstance(names, dict):
            names[name] = None
        else:
            names = (*names, name)
            self._names_by_owner[owner] = names if len(names) <= _MAX_TUPLE_SIZE else dict.fromkeys(names)

    def _remove_from_owner(self, owner: ObjectRef, name: str) -> None:
        names = self._names_by_owner[owner]
        if len(names) == 1:
            del self._names_by_owner[owner]
        elif isinstance(names, dict):
            del names[name]
        else:
            self._names_by_owner[owner] = tuple(other for other in names if other != name)
