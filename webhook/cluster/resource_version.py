"""Comparison of resourceVersions. They are etcd revisions, so they decrease only when etcd is restored."""


def is_older_version(resource_version: str, other_version: str) -> bool:
    """Return whether `resource_version` precedes `other_version`, or False if either is not an integer."""
    return resource_version.isdecimal() and other_version.isdecimal() and int(resource_version) < int(other_version)
