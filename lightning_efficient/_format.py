"""The version that every saved state carries."""

from collections.abc import Mapping
from typing import Any


def check_format(owner: str, state: Mapping[str, Any], newest: int) -> None:
    """Refuse a state that ``owner`` would misread."""
    version = state.get("version")
    if not isinstance(version, int):
        raise ValueError(f"This state was not written by {owner}: it has no format version.")
    if version > newest:
        raise ValueError(
            f"The {owner} state has format version {version}, but this release reads versions up "
            f"to {newest}. Upgrade lightning_efficient to open it."
        )
