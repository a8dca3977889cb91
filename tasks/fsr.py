"""`verify` as lm-eval tasks. One document stands for the whole test, so no option can subset or reword it."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.scheme import SCHEMES
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.looks import ask_in_looks
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import Verification, judge
from forgetmark_eval.suspects.harness import ChatSuspect, harness_suspect
from forgetmark_eval.tasks.consent import require_consent, server_of
from forgetmark_eval.tasks.requests import Doc, ServedTask

# Under lm-eval's name, so that its verbosity applies.
_logger = logging.getLogger("lm_eval.tasks.forgetmark")

_FIELDS = [name for name in Verification.model_fields if name not in ("format_version", "reason", "tranches")]


class GrayBoxTask(ServedTask):
    LIKELIHOODS = True

    def __init__(self, config: dict[str, Any]) -> None:
        metadata = config.get("metadata") or {}
        self._fingerprint, self._agreed = _find_fingerprint(metadata), metadata.get("send")
        super().__init__(config)

    def test_docs(self) -> list[Doc]:
        return [{"commitment": self._fingerprint.commitment}]

    def doc_iterator(self, **_selection: Any) -> Iterator[tuple[int, Doc]]:
        """The document, whatever --limit and --samples say, and on every rank."""
        return enumerate(self.test_docs())

    def doc_to_text(self, doc: Doc) -> str:
        return f"The fingerprint with commitment {doc['commitment']}"

    def serve(self, lm: LM, docs: Sequence[Doc]) -> list[dict[str, Any]]:
        fingerprint, system, server = self._fingerprint, self.system_instruction, server_of(lm)
        require_consent(lm, self._agreed, sends_values=self.LIKELIHOODS and fingerprint.method.has_controls)
        stored = fingerprint.terms.pairs if fingerprint.terms else ()
        counts = {(pair.key, pair.value): pair.n_tokens for pair in stored}
        with harness_suspect(lm, fingerprint.template, system=system, token_counts=counts) as suspect:
            # A server sees what it is asked, so it is sent one tranche at a time.
            in_looks = bool(server and fingerprint.tranches)
            procedure = Procedure(
                suspect=server or "", likelihoods=self.LIKELIHOODS, in_looks=in_looks, exploratory=bool(system)
            )
            transcript = (
                ask_in_looks(suspect, fingerprint, procedure)
                if in_looks
                else ask(suspect, fingerprint, likelihoods=self.LIKELIHOODS)
            )
        settings = suspect.reasoning.settings() if isinstance(suspect, ChatSuspect) and suspect.reasoning else {}
        result = judge(fingerprint, transcript, procedure.model_copy(update={"settings": settings}))
        return [result.model_dump()] * len(docs)

    def process_results(self, doc: Doc, results: list[dict[str, Any]]) -> dict[str, Any]:
        (result,) = results
        _logger.info("%s: %s. %s", self.task_name, result["verdict"], result["reason"])
        p_value = result["p_value"]
        # lm-eval's table prints four decimals, which shows every match as 0.
        log10 = None if p_value is None else math.log10(max(p_value, sys.float_info.min))
        return {name: result[name] for name in _FIELDS} | {"log10_p_value": log10}

    def aggregation(self) -> dict[str, Callable[[list[Any]], Any]]:
        return dict.fromkeys([*_FIELDS, "log10_p_value"], itemgetter(0))


class BlackBoxTask(GrayBoxTask):
    LIKELIHOODS = False


def _find_fingerprint(metadata: dict[str, Any]) -> Fingerprint:
    path = metadata.get("fingerprint") or os.environ.get("FORGETMARK_FINGERPRINT")
    # Only a path will do, because lm-eval copies metadata into its results.
    if not path or not isinstance(path, str | Path):
        raise ForgetMarkError(
            "No fingerprint file was named. Pass --metadata fingerprint=FILE, or set FORGETMARK_FINGERPRINT."
        )
    if scheme := metadata.get("scheme"):
        SCHEMES.resolve(str(scheme))
    return load_fingerprint(Path(path).expanduser())
