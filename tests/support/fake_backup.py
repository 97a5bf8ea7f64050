"""Backup and restore of a FakeApiServer. As in etcd, a restore causes resourceVersions to be used again."""

import copy


def create_backup(server):
    return copy.deepcopy((server._objects, server.events))


def restore_backup(server, backup):
    server._objects, server.events = copy.deepcopy(backup)
