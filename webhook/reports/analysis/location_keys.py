"""Recognizes the node label keys that name a physical location."""

import re

_LOCATION_KEY_PATTERN = re.compile(
    r"(?:^|[-_./])(?:region|zone|datacenter|dc|room|hall|row|rack|cabinet|chassis|(?:fault|failure)-?domain)"
    r"(?:[-_.]?(?:id|name))?$",
    re.IGNORECASE,
)


def is_location_key(key: str) -> bool:
    """Return True for the key of a zone or a rack, and False for that of a node pool or a capacity type.

    Only the key distinguishes them, since all of these labels partition the nodes.
    """
    return _LOCATION_KEY_PATTERN.search(key) is not None
