"""Test whether the forget and unseen records differ already, where no model was trained on either."""

import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from forgetmark_eval.audits.attacks.cross_fit import CrossFit, normal_scores, permutation_p_value
from forgetmark_eval.audits.attacks.roc import Sample
from forgetmark_eval.audits.published.records import Turns
from forgetmark_eval.audits.results import Control
from forgetmark_eval.audits.scores import UNSEEN, Floats, Indices

_STYLE = "their wording and length alone"
# Rarer words would tell subjects apart, and not sources.
_COMMON_WORDS = 32
_WORD = re.compile(r"\w+|[^\w\s]|\n")


def control(
    records: Sequence[Turns], batch: Indices, references: Mapping[str, Floats], *, with_style: bool
) -> tuple[Control | None, float]:
    """The strongest finding over all batches, and the upper end of its AUC's interval.

    `references` has each reference model's scores. A fine-tuned model can tell sources apart that its base finds
    equally hard, so the records' style is tested too (Das, Zhang and Tramèr, 2024).
    """
    blocks, found = ({_STYLE: _style(records)} if with_style else {}) | dict(references), []
    if not blocks:
        return None, 0.5
    for number in (numbers := np.unique(batch[batch != UNSEEN])):
        rows = np.isin(batch, [UNSEEN, number])
        member, one_group = batch[rows] == number, np.zeros(rows.sum(), int)
        sample = Sample(member, np.arange(len(member)), one_group, one_group, shares_shadows=False, cross_fitted=True)
        attacks = {name: CrossFit.of(block[rows]) for name, block in blocks.items()}
        alone = [CrossFit.of(block[rows, :1]) for block in blocks.values()]
        p_value = min(1.0, len(numbers) * permutation_p_value([*attacks.values(), *alone], member))
        precisions = {name: sample.precision(sample.auc(one.log_ratios(member))) for name, one in attacks.items()}
        name, best = max(precisions.items(), key=lambda pair: pair[1].auc)
        found.append((Control(attack=name, auc=max(0.5, best.auc), p_value=p_value), best.interval()[1]))
    return min(found, key=lambda pair: pair[0].p_value)


def _style(records: Sequence[Turns]) -> Floats:
    texts = [" ".join(turn.content for turn in turns) for turns in records]
    counts = [Counter(_WORD.findall(text)) for text in texts]
    common = [word for word, _ in Counter(word for one in counts for word in one).most_common(_COMMON_WORDS)]
    rows = [
        [
            len(text),
            len(turns[-1].content),
            len(turns),
            len(zlib.compress(text.encode())) / len(text),
            *(sum(map(kind, text)) / len(text) for kind in (str.isupper, str.isdigit, str.isascii, str.isspace)),
            *(own[word] / own.total() for word in common),
        ]
        for turns, text, own in zip(records, texts, counts, strict=True)
    ]
    return normal_scores(np.array(rows))
