"""Read and check what each change needs, before any cell runs."""

import importlib.util
from typing import Any

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.hashing import digest
from forgetmark_eval.merge_recipes.changes import read_template
from forgetmark_eval.merge_recipes.config import (
    Change,
    Finetune,
    Mark,
    Merge,
    Paraphrase,
    PerplexityFilter,
    Quantize,
    Template,
)
from forgetmark_eval.merge_recipes.finetuning import training_data
from forgetmark_eval.models.content import content_digest
from forgetmark_eval.models.dialogues import read_dialogues
from forgetmark_eval.models.options import LoadOptions


def link_inputs(change: Change, strength: Any, fingerprint: Fingerprint, load: LoadOptions) -> Any:
    """What a link's result depends on: the contents of its files and models, and never their names."""
    match change:
        case Merge():
            return change.kind  # The recipe holds the rest.
        case Finetune():
            return change.model_dump(exclude={"name", "then", "data"}), digest(training_data(change, fingerprint))
        case Mark():
            other = load_fingerprint(strength)
            if other.identity == fingerprint.identity:
                raise ForgetMarkError(f"{strength} is the fingerprint under test. Mark again with another one.")
            retention = change.retention and digest(read_dialogues(change.retention))
            return change.kind, other.identity, retention, change.embed.model_dump()
        case Template():
            return change.kind, read_template(strength)
        case Paraphrase():
            return change.kind, content_digest(strength, load)
        case PerplexityFilter():
            return change.kind, strength, content_digest(change.estimator, load)
        case Quantize() if not importlib.util.find_spec("torchao"):
            raise ForgetMarkError("Quantisation needs torchao: pip install '.[quantize]' in a clone.")
    return change.kind, strength
