"""The `forgetmark` command. Each module adds its subcommands, which import a workflow only when they run."""

from forgetmark_eval.cli import audits, evaluation, fingerprint, marking, verification  # noqa: F401
from forgetmark_eval.cli.group import main as main
