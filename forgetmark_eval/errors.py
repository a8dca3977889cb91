"""The one exception that users see."""

from pydantic import ValidationError


class ForgetMarkError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """The headline of a library's error, for use inside our own message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def describe_invalid(error: ValidationError) -> str:
    """Name the first bad field. Its value is left out, because it may be a secret."""
    problem = error.errors(include_input=False)[0]
    field = ".".join(str(part) for part in problem["loc"])
    reason = "unknown field" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
    return f"{field}: {reason}" if field else reason
