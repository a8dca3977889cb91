"""From what models predict at each token to scores for each record. No score knows a record's role."""

from typing import NamedTuple

from forgetmark_eval.audits.scores import Floats, Indices

CONTEXT, QUESTION, ANSWER = range(3)


class Tokens(NamedTuple):
    """Every scored token of every record."""

    record: Indices
    id: Indices
    part: Indices
    place: Indices
    n_records: int


class Readings(NamedTuple):
    """What one model says at each of those tokens."""

    log_odds: Floats
    mean: Floats
    spread: Floats
    """The mean and standard deviation of the log-probability of a token that the model draws."""
    top: Floats
    """The log-probability of its likeliest token."""
