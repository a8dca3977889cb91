"""Score one stage of one model, so that `audit scores` can read what --log_samples writes."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval.api.model import LM

from forgetmark_eval.audits.config import Columns
from forgetmark_eval.audits.data import column_names, dataset_of
from forgetmark_eval.audits.prompting import LABEL_TEMPLATE
from forgetmark_eval.audits.unlearning.releases import Release
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.files.tables import read_table
from forgetmark_eval.harness.borrowing import borrow_model, can_borrow
from forgetmark_eval.models.prompts import PLAIN
from forgetmark_eval.suspects.harness import log_likelihoods
from forgetmark_eval.tasks.requests import Doc, ServedTask

_NEEDED = ("examples", "name", "stage")
# A float32 log-probability cannot tell anything nearer to 1 from 1.
_NEAREST_TO_ZERO = -3e-8


class AuditTask(ServedTask):
    def __init__(self, config: dict[str, Any]) -> None:
        metadata = config.get("metadata") or {}
        if missing := [name for name in _NEEDED if metadata.get(name) is None]:
            raise ForgetMarkError(f"No {missing[0]} was given. Pass --metadata examples=FILE,name=MODEL,stage=STAGE.")
        path = Path(metadata["examples"])
        frame = read_table(path, ["example", "role"], ["text", "label", "prompt", "response"])
        kind = ("text", "label") if "label" in frame else ("prompt", "response")
        columns = Columns.model_validate({"id": "example"} | {name: name for name in kind})
        if not set(column_names(columns)) <= set(frame):
            raise ForgetMarkError(f"{path} needs the columns text and label, or prompt and response.")
        self._dataset = dataset_of(frame, columns, str(path))
        self._prompt = read_text(Path(metadata["icul_prompt"])).strip() if metadata.get("icul_prompt") else ""
        place = {"model": str(metadata["name"]), "run": str(metadata.get("run", "")), "stage": str(metadata["stage"])}
        self._docs = [place | row for row in frame[["example", "role"]].astype(str).to_dict("records")]
        super().__init__(config)

    def test_docs(self) -> list[Doc]:
        return self._docs

    def doc_to_text(self, doc: Doc) -> str:
        return f"Example {doc['example']}"

    def serve(self, lm: LM, docs: Sequence[Doc]) -> list[float]:
        items, labels = [self._dataset.by_id[doc["example"]] for doc in docs], self._dataset.labels
        if can_borrow(lm):
            with borrow_model(lm) as model:
                release = Release(model, labels, self._prompt)
                release.require_distinct_labels()
                return [reading.score for reading in release.read(items)]
        if self._prompt:
            raise ForgetMarkError("icul_prompt needs --model hf: other back ends cut a long prompt without saying so.")
        template = LABEL_TEMPLATE if labels else PLAIN
        totals = log_likelihoods(lm, [(template.prompt(text), template.continuation(label)) for text, label in items])
        return [total - math.log(-math.expm1(min(total, _NEAREST_TO_ZERO))) for total in totals]

    def process_results(self, doc: Doc, results: list[float]) -> dict[str, float]:
        return {"score": results[0]}

    def aggregation(self) -> dict[str, Callable[[list[float]], float]]:
        return {"score": fmean}
