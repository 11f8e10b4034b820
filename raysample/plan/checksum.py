"""Checksums of JSON values. States and journals hold them, so they must not change between releases."""

import hashlib
import json
from typing import Any


def checksum(value: Any) -> str:
    """16 hex digits that follow the value, and not the layout or the order of keys that it was stored in."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=dict)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
