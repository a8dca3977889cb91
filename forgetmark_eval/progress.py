"""Progress bars, on stderr so that stdout holds results alone."""

import sys
from typing import NoReturn

from tqdm import tqdm


def progress_bar(label: str | None, total: int, *, unit: str = "it") -> "tqdm[NoReturn]":
    """A bar that is hidden when `label` is None, and that redraws rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(desc=label, total=total, unit=unit, disable=label is None, mininterval=interval, file=sys.stderr)
