"""Suggests the intended name for a typo."""

import difflib
import unicodedata
from functools import lru_cache

# Above the similarity of distinct valid names: `resourceClaims` and `resources`, `DeploymentConfig` and `Deployment`.
_MIN_SIMILARITY = 0.8


@lru_cache(maxsize=4096)
def find_closest_name(input_name: str, known_names: tuple[str, ...]) -> str | None:
    """Return the entry of `known_names` that `input_name` equals or is a typo of, ignoring case, or None."""
    by_lower_case = {name.lower(): name for name in known_names}
    normalized_name = unicodedata.normalize("NFKC", input_name).strip().lower()
    matches = difflib.get_close_matches(normalized_name, by_lower_case, 1, _MIN_SIMILARITY)
    return by_lower_case[matches[0]] if matches else None
