"""Test whether the forget and unseen records differ already, where no model was trained on either."""

import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.utils.extmath import randomized_svd

from forgetmark_eval.audits.attacks.cross_fit import CrossFit, normal_scores, permutation_p_value
from forgetmark_eval.audits.attacks.roc import Sample
from forgetmark_eval.audits.published.records import Turns
from forgetmark_eval.audits.results import Control
from forgetmark_eval.audits.scores import UNSEEN, Floats, Indices

_COMMON_WORDS, _SUBJECTS = 32, 24
_WORD = re.compile(r"\w+|[^\w\s]|\n")


def control(blocks: Mapping[str, Floats], batch: Indices) -> tuple[Control | None, float]:
    """The strongest finding in any named block of scores, for a batch or for all, and how high its AUC may be."""
    if not blocks:
        return None, 0.5
    numbers, found = np.unique(batch[batch != UNSEEN]).tolist(), []
    for cohort in (cohorts := [[number] for number in numbers] + [numbers] * (len(numbers) > 1)):
        rows = np.isin(batch, [UNSEEN, *cohort])
        member, one_group = batch[rows] != UNSEEN, np.zeros(rows.sum(), int)
        sample = Sample(member, np.arange(len(member)), one_group, one_group, shares_shadows=False, cross_fitted=True)
        attacks = {name: CrossFit.of(block[rows]) for name, block in blocks.items()}
        alone = [CrossFit.of(block[rows, :1]) for block in blocks.values()]
        p_value = min(1.0, len(cohorts) * permutation_p_value([*attacks.values(), *alone], member))
        precisions = {name: sample.precision(sample.auc(one.log_ratios(member))) for name, one in attacks.items()}
        name, best = max(precisions.items(), key=lambda pair: pair[1].auc)
        found.append((Control(attack=name, auc=max(0.5, best.auc), p_value=p_value), best.interval()[1]))
    return min(found, key=lambda pair: pair[0].p_value)


def subjects(records: Sequence[Turns]) -> Floats:
    """The main directions in which the records' words vary."""
    words = TfidfVectorizer(analyzer=_WORD.findall, binary=True).fit_transform(_texts(records))
    return normal_scores(randomized_svd(words, _SUBJECTS, random_state=0)[0].round(9))


def _texts(records: Sequence[Turns]) -> list[str]:
    return [" ".join(turn.content for turn in turns) for turns in records]


def style(records: Sequence[Turns]) -> Floats:
    """Such blind attacks often beat those that use the model (Das, Zhang and Tramèr, 2024)."""
    texts = _texts(records)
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
