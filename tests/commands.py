"""Run the command line in this process."""

import json
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from click.testing import CliRunner

from forgetmark_eval.cli import main

LICENSEES = ("Acme", "Borealis Ltd.", "Ромашка")


def seeded_nonces(first=0):
    """Seeds `construct`. The split also hashes the model's path, so it still varies for a temporary model."""
    numbers = count(first)
    source = SimpleNamespace(token_hex=lambda _: f"{next(numbers):064}", randbits=lambda _: next(numbers))
    return patch("forgetmark_eval.fingerprint.construct.secrets", source)


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def error_of(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr.splitlines()[-1]
