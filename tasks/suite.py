"""The class behind the YAML files in harmlessness/."""

from forgetmark_eval.harmlessness.definitions import SuiteTask
from forgetmark_eval.tasks.tracebacks import shorten_our_errors

__all__ = ["SuiteTask"]

shorten_our_errors()
