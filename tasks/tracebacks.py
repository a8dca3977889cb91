"""lm-eval's command catches nothing, so our errors would end in a traceback."""

import sys
from types import TracebackType

from forgetmark_eval.errors import ForgetMarkError


def shorten_our_errors() -> None:
    """Print an uncaught ForgetMarkError as its message. Callers can still catch it, and other errors are untouched."""
    original = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, ForgetMarkError):
            print(f"Error: {error}", file=sys.stderr)
        else:
            original(kind, error, traceback)

    sys.excepthook = report
