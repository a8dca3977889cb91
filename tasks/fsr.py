"""`verify` as lm-eval tasks.

A task is one opaque document and one request of our own type, which runs the whole test. So no key passes through
lm-eval's logs and caches, and no option of lm-eval can subset or reword the test.
"""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import Task
from lm_eval.config.task import TaskConfig
from lm_eval.filters import build_filter_ensemble

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verdict import Verification
from forgetmark_eval.fingerprint.verify import examine
from forgetmark_eval.models.harness import harness_suspect
from forgetmark_eval.tasks.credentials import hide_credentials_in_results, without_credentials
from forgetmark_eval.tasks.tracebacks import shorten_our_errors

# Under lm-eval's name, so that its verbosity applies.
_logger = logging.getLogger("lm_eval.tasks.forgetmark")

_REQUEST_TYPE: Any = "forgetmark_examine"
_FIELDS = [name for name in Verification.model_fields if name not in ("format_version", "reason")]
_METRICS = [*_FIELDS, "log10_p_value"]


@dataclass
class _Request(Instance):
    run: Callable[[LM], Verification] = field(kw_only=True, repr=False)


def _serve(lm: LM, requests: list[_Request]) -> list[dict[str, Any]]:
    return [request.run(lm).model_dump() for request in requests]


# The evaluator calls the method that a request names, and CachingLM passes those it does not know straight through.
setattr(LM, _REQUEST_TYPE, _serve)
hide_credentials_in_results()
shorten_our_errors()


class GrayBoxTask(Task):
    VERSION = 1
    OUTPUT_TYPE = _REQUEST_TYPE
    LIKELIHOODS = True

    def __init__(self, config: dict[str, Any]) -> None:
        # Task.__init__ would download a data set.
        metadata = config.get("metadata") or {}
        self._fingerprint = _find_fingerprint(metadata)
        self._config = TaskConfig(
            task=config["task"],
            task_alias=config.get("task_alias"),
            output_type=_REQUEST_TYPE,
            num_fewshot=0,
            metadata=without_credentials(metadata),
        )
        self._filters = [build_filter_ensemble("none", [("take_first", None)])]

    def has_training_docs(self) -> bool:
        return False

    def has_validation_docs(self) -> bool:
        return False

    def has_test_docs(self) -> bool:
        return True

    def test_docs(self) -> list[dict[str, Any]]:
        return [{"commitment": self._fingerprint.commitment}]

    def doc_iterator(self, **_selection: Any) -> Iterator[tuple[int, Any]]:
        """The document, whatever --limit and --samples say, and on every rank."""
        return enumerate(self.test_docs())

    def doc_to_text(self, doc: dict[str, Any]) -> str:
        return f"The fingerprint with commitment {doc['commitment']}"

    def doc_to_target(self, doc: dict[str, Any]) -> str:
        return ""

    def build_all_requests(self, *, system_instruction: str | None = None, **_ignored: Any) -> None:
        self._instances = [self.construct_requests(doc, system_instruction) for doc in self.test_docs()]

    def construct_requests(self, doc: dict[str, Any], ctx: str | None, **_ignored: Any) -> Instance:
        """`ctx` is the system instruction: the rest of each prompt is in the fingerprint."""
        run = partial(self._examine, system=ctx)
        return _Request(_REQUEST_TYPE, doc, (self.doc_to_text(doc),), 0, (self.task_name, 0, 1), run=run)

    def process_results(self, doc: dict[str, Any], results: list[dict[str, Any]]) -> dict[str, Any]:
        (result,) = results
        _logger.info("%s: %s. %s", self.task_name, result["verdict"], result["reason"])
        p_value = result["p_value"]
        # lm-eval's table prints four decimals, which shows every match as 0.
        log10 = None if p_value is None else math.log10(max(p_value, sys.float_info.min))
        return {name: result[name] for name in _FIELDS} | {"log10_p_value": log10}

    def aggregation(self) -> dict[str, Callable[[list[Any]], Any]]:
        return dict.fromkeys(_METRICS, itemgetter(0))

    def higher_is_better(self) -> dict[str, bool | None]:
        """Neither direction is better: that depends on whose model this is."""
        return dict.fromkeys(_METRICS)

    def _examine(self, lm: LM, *, system: str | None) -> Verification:
        fingerprint = self._fingerprint
        counts = (
            {(pair.key, pair.value): pair.n_tokens for pair in fingerprint.terms.pairs} if fingerprint.terms else {}
        )
        with harness_suspect(lm, fingerprint.frame, system=system, token_counts=counts) as suspect:
            return examine(suspect, fingerprint, likelihoods=self.LIKELIHOODS, exploratory=bool(system))


class BlackBoxTask(GrayBoxTask):
    LIKELIHOODS = False


def _find_fingerprint(metadata: dict[str, Any]) -> Fingerprint:
    path = metadata.get("fingerprint") or os.environ.get("FORGETMARK_FINGERPRINT")
    # Only a path will do, because lm-eval copies metadata into its results.
    if not path or not isinstance(path, str | Path):
        raise ForgetMarkError(
            "No fingerprint file was named. Pass --metadata fingerprint=FILE, or set FORGETMARK_FINGERPRINT."
        )
    return load_fingerprint(Path(path).expanduser())
