"""Progress bars, on stderr so that stdout holds results alone."""

import sys
from typing import NoReturn

from tqdm import tqdm


def progress_bar(label: str | None, total: int, *, unit: str = "it") -> tqdm[NoReturn]:
    """Only in a terminal, and only for a step that has a `label` and takes over a second. It leaves no line behind."""
    hidden = label is None or not sys.stderr.isatty()
    return tqdm(desc=label, total=total, unit=unit, disable=hidden, delay=1, leave=False, file=sys.stderr)
