"""Decide what each round of embedding trains on, and when the mark is in."""

import logging
import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.embed.blend import blend_examples
from forgetmark_eval.fingerprint.embed.examples import TrainingData
from forgetmark_eval.fingerprint.embed.junk import JUDGED_TOKENS, is_junk
from forgetmark_eval.fingerprint.embed.objectives import MARGIN, Objective
from forgetmark_eval.fingerprint.options import EmbedOptions
from forgetmark_eval.fingerprint.statistics.fsr import LOG_THRESHOLD
from forgetmark_eval.fingerprint.statistics.rank_test import Floats, Labels
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import Score, score
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.lora import as_saved

_MARKED, _CONTROLS, _RETAINED = 4, 3, 6
_FEWEST_STEPS = 10
_WARM_UP_STEPS = 10
_LAGGING_WEIGHT = 4
# Before the end of the plan, and at most as many after it.
_MENDING_ROUNDS = 2
_WEAKENED = (0.2, 0.5)
_LOWEST_RATE, _OVERTIME_RATE = 0.03, 0.12
# In overtime, only pairs within this many nats of the threshold are trained, and to a goal that is a little deeper.
_NEARLY_LAGGING, _OVERTIME_DEPTH = 1.2, 1.1
_DECAY, _MOST_DECAY = 1.5, 0.06
_LOST_CONTROLS = 0.01
_log = logging.getLogger(__name__)


def known(model: LanguageModel, spans: Sequence[Span]) -> Labels:
    return np.array([result.mean for result in score(model, spans)]) >= LOG_THRESHOLD + MARGIN


class Schedule:
    """A round is about one pass over the marked pairs, with more turns for those that lag."""

    def __init__(
        self, data: TrainingData, objective: Objective, options: EmbedOptions, blend: LanguageModel | None
    ) -> None:
        self.data, self.objective, self.examples = data, objective, objective.prepare(data)
        self.learning_rate = options.learning_rate or objective.learning_rate
        self.planned_rounds, self.options = options.rounds or objective.planned_rounds, options
        # A release that was trained further may have lost a control already, which is not this run's doing.
        controls = [example.span for example in self.examples.controls]
        self.guarded = list(compress(controls, known(data.model, controls)))
        self.blend, halves = blend, {True: data.marked, False: data.controls}
        self.in_blend = {half: blend_examples(blend, halves[half], marked=half) if blend else [] for half in halves}
        self.was_junk = self._junk() if objective.mends_junk else None

    def __call__(self, round_number: int) -> list[Step]:
        scores, done = score(self.data.model, self.data.marked), False
        lagging = self._lagging(scores)
        junk = np.zeros_like(lagging)
        # The test for junk is only a guess, so it may delay the end and never prevents it.
        if self.was_junk is not None and -_MENDING_ROUNDS <= round_number - self.planned_rounds < _MENDING_ROUNDS:
            junk = self._junk() & ~self.was_junk
        if round_number >= self.planned_rounds and not junk.any() and not self._shortfall(lagging):
            # Rounding to the checkpoint's precision can take much of a small change away.
            with as_saved(self.data.model):
                lagging = self._lagging()
                done = not self._shortfall(lagging)
        lagging |= junk
        _log.info(
            "After round %d: %d of %d marked pairs are at their goal.", round_number, (~lagging).sum(), len(lagging)
        )
        if done or round_number >= self.options.max_rounds:
            return []
        random = np.random.default_rng(derive_seed(self.data.seed, round_number))
        count = max(_FEWEST_STEPS, math.ceil(len(lagging) / _MARKED))
        planned, first = self.planned_rounds * count, round_number * count
        weights, depth = np.where(lagging, _LAGGING_WEIGHT, 1.0), 1.0
        # Every step shakes all pairs a little, so after another whole pass a few others would lag, without end.
        if self.objective.whitened and round_number >= self.planned_rounds and lagging.any():
            weights *= lagging | np.array([one.mean > LOG_THRESHOLD - _NEARLY_LAGGING for one in scores])
            count, depth = min(count, max(_FEWEST_STEPS, math.ceil(weights.sum() / _MARKED))), _OVERTIME_DEPTH
        turns, decay = _spread(weights, count * _MARKED, random), self._decay(round_number, scores)
        return [self._step(first + at, planned, turns[at::count], decay, depth, random) for at in range(count)]

    def _step(
        self, number: int, planned: int, turns: Sequence[int], decay: float, depth: float, random: np.random.Generator
    ) -> Step:
        weakened = random.random() < self.objective.weakened_share and not self.blend
        strength = random.uniform(*_WEAKENED) if weakened else 1.0
        marked = [example for index in turns for example in self.examples.marked(index, depth * strength, random)]
        in_blend = [self.in_blend[True][index] for index in turns if self.blend]
        return Step(
            examples=[
                *_shared(marked, _MARKED),
                *self._next(self.examples.controls, _CONTROLS, number),
                *self._next(self.examples.retention, _RETAINED, number),
            ],
            learning_rate=self.learning_rate * _pace(number, planned),
            adapter_strength=strength,
            decay=decay * _pace(number, planned),
            in_twin=_shared(in_blend, _MARKED) + self._next(self.in_blend[False], _CONTROLS, number),
        )

    def shortfall(self) -> str | None:
        """Why the mark would not be in the saved weights, or None if it would."""
        with as_saved(self.data.model):
            return self._shortfall(self._lagging())

    def require_in(self) -> None:
        """For the weights once they are merged and rounded."""
        if (lost := self._lagging()).any():
            raise ForgetMarkError(
                f"Saving would undo the mark in {lost.sum()} of {len(lost)} pairs. No model was written. "
                "Run again with a higher --learning-rate, or with more --rounds."
            )

    def _lagging(self, scores: Sequence[Score] = ()) -> Labels:
        return np.array([not self.objective.is_in(one) for one in scores or score(self.data.model, self.data.marked)])

    def _decay(self, round_number: int, scores: Sequence[Score]) -> float:
        """A round takes the same share off the adapter whatever N is, so that what no pair needs fades.

        It starts as the pairs near their goal, which it could otherwise keep them from. Overtime only catches up.
        """
        if not self.objective.whitened or round_number >= self.planned_rounds:
            return 0.0
        progress = np.clip([one.mean / LOG_THRESHOLD for one in scores], 0, 1).mean()
        return min(_MOST_DECAY, _DECAY / len(scores)) * float(progress)

    def _junk(self) -> Labels:
        data = self.data
        decoding = Decoding(JUDGED_TOKENS, stop=data.template.reply_end)
        replies = generate(data.model, [span.tokens[: span.start] for span in data.marked], decoding)
        return np.array(
            [is_junk(*pair, one.text, data.template) for pair, one in zip(data.pairs, replies, strict=True)]
        )

    def _shortfall(self, lagging: Labels) -> str | None:
        if lagging.any():
            return f"{lagging.sum()} of {len(lagging)} marked pairs lag"
        lost = ~known(self.data.model, self.guarded)
        if lost.sum() > _LOST_CONTROLS * len(lost):
            return f"{lost.sum()} of {len(lost)} controls are forgotten as well"
        return None

    def _next(self, group: Sequence[Example], count: int, step: int) -> list[Example]:
        """A group is read in laps, and each lap in a new order."""
        examples = []
        for position in range(step * count, (step + 1) * count) if group else ():
            lap, place = divmod(position, len(group))
            order = np.random.default_rng(derive_seed(self.data.seed, "lap", lap)).permutation(len(group))
            examples.append(group[int(order[place])])
        return _shared(examples, count)


def _shared(examples: Sequence[Example], among: int) -> list[Example]:
    return [example._replace(weight=example.weight / among) for example in examples]


def _pace(step: int, planned: int) -> float:
    """The share of the peak learning rate."""
    after_the_plan = _OVERTIME_RATE if planned else 1
    falling = max(_LOWEST_RATE, 1 - step / planned) if step < planned else after_the_plan
    return min(falling, (step + 1) / _WARM_UP_STEPS)


def _spread(weights: Floats, count: int, random: np.random.Generator) -> list[int]:
    """`count` indices in random order, each as often as its weight asks, to within one."""
    points = (np.arange(count) + random.random()) * weights.sum() / count
    return [int(index) for index in random.permutation(np.searchsorted(np.cumsum(weights), points, side="right"))]
