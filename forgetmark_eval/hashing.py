"""Content digests, which name cached work and bind a fingerprint."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """SHA-256 of JSON data in one canonical spelling. Stored fingerprints depend on that spelling."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"), ensure_ascii=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def derive_seed(*parts: Any) -> int:
    """An independent 128-bit seed for each distinct list of parts."""
    return int(digest(*parts)[:32], 16)
