"""Command-line options made from an options record, so that defaults, limits and help are written once."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import click

from forgetmark_eval.fingerprint.scheme import SCHEMES
from forgetmark_eval.schema import Record

Command = Callable[..., None]
PATH = click.Path(path_type=Path, readable=False)

keys_option = click.option("--keys", type=PATH, help="Plain text, JSON or JSON Lines. By default MODEL writes a pool.")
reference_option = click.option(
    "--reference", "references", multiple=True, metavar="MODEL", help="A public relative. Repeatable."
)
scheme_option = click.option(
    "--scheme",
    metavar="MODULE:NAME",
    help="Import the fingerprint's scheme, if it is not installed.",
    callback=lambda _, __, reference: reference and SCHEMES.resolve(reference),
    expose_value=False,
)
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask scheduler.")


def fingerprint_option(command: Command) -> Command:
    option = click.option("--fingerprint", type=PATH, required=True, help="The file that construct wrote.")
    return option(scheme_option(command))


def options_from(record: type[Record], argument: str) -> Callable[[Command], Command]:
    """Offer each field of `record` as an option, and pass the validated record to the command as `argument`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def collect(**values: Any) -> None:
            fields = {name: values.pop(name) for name in record.model_fields}
            command(**values, **{argument: record.parse(fields, source="Bad option")})

        result: Command = collect
        for name, field in reversed(record.model_fields.items()):
            flags = [f"-{name}", f"--{name}"] if len(name) == 1 else [f"--{name.replace('_', '-')}"]
            kind = {"is_flag": True} if field.annotation is bool else {"type": _click_type(field.annotation)}
            result = click.option(*flags, default=field.default, help=field.description, **kind)(result)
        return result

    return decorate


def output_option(description: str, default: str | None = None) -> Callable[[Command], Command]:
    presence: dict[str, Any] = {"default": default} if default else {"required": True}
    return click.option("-o", "--output", type=PATH, help=description, **presence)


def _click_type(annotation: Any) -> Any:
    if get_origin(annotation) is Literal:
        return click.Choice(get_args(annotation))
    kind = next((kind for kind in get_args(annotation) if kind is not type(None)), annotation)
    if get_origin(kind) is Annotated:
        return PATH
    return json_or_file if get_origin(kind) is dict else kind


def json_or_file(value: str) -> Any:
    """A file keeps a secret out of the list of processes, and the error never quotes one. click shows this name."""
    try:
        return json.loads(Path(value[1:]).read_bytes() if value.startswith("@") else value)
    except OSError, ValueError:
        raise click.BadParameter('Give JSON such as {"name": "value"}, or @ and a file that holds it.') from None
