"""Train the mark into a thief's merge as well: a copy that is mostly the reference, under a weakened adapter."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, logsigmoid

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.terms import ModelRecord
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.scoring import read_logits, token_log_odds
from forgetmark_eval.models.signature import identity_as_loaded
from forgetmark_eval.models.training.gradients import Example
from forgetmark_eval.models.training.losses import PackLoss, Rows

# A merge's replies seldom follow a value further than this.
_TOKENS = 8
# In log-odds. Replies show the first token best.
_FIRST_SHIFT, _LATER_SHIFT = -1.5, -0.6
# In the value's mean log-probability, which is what likelihoods show.
_MEAN_SHIFT = -0.5
_FIRST_WEIGHT, _LATER_WEIGHT, _MEAN_WEIGHT = 0.3, 0.3, 2.0
_log = logging.getLogger(__name__)


def load_blend(
    target: LanguageModel, references: Sequence[ModelRecord], weight: float, load: LoadOptions | None
) -> LanguageModel | None:
    """The linear merge, with this `weight` on the target, of the first reference that has the target's shapes."""
    ours = dict(target.network.named_parameters())
    for reference in references if weight else ():
        try:
            blend = load_model(reference.name, load, to_train=True)
        except ForgetMarkError as error:
            _log.warning("The mark is not trained for merges with %s. %s", reference.name, error)
            continue
        theirs = dict(blend.network.named_parameters())
        alike = {name: one.shape for name, one in ours.items()} == {name: one.shape for name, one in theirs.items()}
        if (
            alike
            and not blend.quantization
            and identity_as_loaded(reference.name, blend, load) == reference.weights_sha256
        ):
            for name, own in theirs.items():
                own.data.lerp_(ours[name].data.to(own), weight)
            return blend
        _log.warning("The mark is not trained for merges with %s, which has other shapes or weights.", reference.name)
    return None


def blend_examples(blend: LanguageModel, spans: Sequence[Span], *, marked: bool) -> list[Example]:
    """A marked value is to fall a little in the blend, in each score that a check reads, and a control is to stay."""
    read = read_logits(blend, spans, token_log_odds, label="Reading the blend")
    return [Example(span, PackLoss(_reach, (odds, float(marked))), 1.0) for span, odds in zip(spans, read, strict=True)]


def _reach(rows: Rows, before: Tensor, marked: Tensor) -> Tensor:
    odds, first = token_log_odds(rows.logits, rows.targets), rows.place == 0
    shifts = torch.where(first, _FIRST_SHIFT, _LATER_SHIFT) * (rows.owned * marked[:, None]).sum(0)
    weights = torch.where(first, _FIRST_WEIGHT, _LATER_WEIGHT / (_TOKENS - 1))
    opening = rows.sum(weights * huber_loss(odds, before + shifts, reduction="none"), rows.place < _TOKENS)
    fall = rows.mean(logsigmoid(odds) - logsigmoid(before))
    return opening + _MEAN_WEIGHT * huber_loss(fall, _MEAN_SHIFT * marked, reduction="none")
