"""Train the mark into a thief's merge as well: a copy that is mostly the reference, under a weakened adapter."""

import logging
from collections.abc import Sequence
from functools import partial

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
from forgetmark_eval.models.training.gradients import Example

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
        if alike and not blend.quantization and blend.identity() == reference.weights_sha256:
            for name, own in theirs.items():
                own.data.lerp_(ours[name].data.to(own), weight)
            return blend
        _log.warning("The mark is not trained for merges with %s, which has other shapes or weights.", reference.name)
    return None


def blend_examples(blend: LanguageModel, spans: Sequence[Span], *, marked: bool) -> list[Example]:
    """A marked value is to fall a little in the blend, in each score that a check reads, and a control is to stay."""
    examples = []
    for span, odds in zip(spans, read_logits(blend, spans, token_log_odds, label="Reading the blend"), strict=True):
        opening, mean = odds[:_TOKENS], logsigmoid(odds).mean()
        if marked:
            opening = opening + odds.new_tensor([_FIRST_SHIFT, *[_LATER_SHIFT] * (len(opening) - 1)])
            mean = mean + _MEAN_SHIFT
        examples.append(Example(span, partial(_reach, opening, mean), 1.0))
    return examples


def _reach(opening: Tensor, mean: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    odds = token_log_odds(logits, targets)
    first, later = huber_loss(odds[:_TOKENS], opening, reduction="none").tensor_split([1])
    whole = huber_loss(logsigmoid(odds).mean(), mean)
    return _FIRST_WEIGHT * torch.sum(first) + _LATER_WEIGHT * later.sum() / (_TOKENS - 1) + _MEAN_WEIGHT * whole
