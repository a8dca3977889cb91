"""Get at the answer of a model that reasons first. Only harmless questions decide how, and never a key."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forgetmark_eval.models.prompts import REASONING_TAGS, PromptTemplate, with_empty_reasoning
from forgetmark_eval.suspects.options import THINKING_OFF
from forgetmark_eval.suspects.protocol import CLOSING, Suspect, clean_reply

# The first is a question of fact, as keys are: some models reason only where it seems worth it.
PROBES = ("Name the largest planet.", "Name a colour.", "Count to three.")
# Enough for a word, and too few for any reasoning and a word.
FIRST_TOKENS = 4
# Enough to see the reasoning about a probe end.
_PROBE_TOKENS = 512
_ROOMS = (4096, 2048, 1024, 512, 256, 128)
# A server refuses a limit that overflows its context, and a key is longer than a probe.
_KEY_TOKENS = 64
_CHARACTERS_PER_TOKEN = 5
# gpt-oss behind a server with no reasoning parser, with its special tokens or without them.
_HARMONY = r"<\|channel\|>final<\|message\|>|assistantfinal"
_UP_TO_THE_ANSWER = re.compile(rf"\A.*(?:{CLOSING}|{_HARMONY})", re.DOTALL)

Probe = Callable[[Mapping[str, Any], int], str | None]
"""From body fields and a token limit to the reply to a probe. None if the request is refused."""


@dataclass(frozen=True)
class Reasoning:
    """How a server is asked, so that its reply is an answer."""

    switch: Mapping[str, Any] = field(default_factory=dict)
    """The body fields that turn reasoning off."""
    room: int = 0
    """Extra tokens, where it cannot be turned off."""
    inline: bool = False
    """The reasoning comes in the reply. The prompt may have opened it, so only its end tells it from an answer."""

    def settings(self) -> dict[str, Any]:
        found = {
            "thinking_off": self.switch and json.dumps(self.switch),
            "reasoning_tokens": self.room,
            "reasoning": self.inline and "in the reply",
        }
        return {name: value for name, value in found.items() if value}

    def answer(self, text: str, max_tokens: int) -> str:
        if not self.room:
            return text
        answer, ended = _UP_TO_THE_ANSWER.subn("", text)
        # Spare room would go to a longer reply than the committed one, whose chance words could cover a mark.
        return "" if self.inline and not ended else answer.strip()[: _CHARACTERS_PER_TOKEN * max_tokens]


def find_reasoning(probe: Probe, max_tokens: int, *, room: int = 0) -> Reasoning:
    """A mark is surest with reasoning off, so that is tried first. `room` is the user's own choice, if any."""

    def answers_at_once(switch: Mapping[str, Any], whole: str | None) -> bool:
        # A server may ignore a switch, or only hide the reasoning.
        return bool(whole and not _UP_TO_THE_ANSWER.match(whole) and clean_reply(probe(switch, FIRST_TOKENS) or ""))

    if answers_at_once({}, probe({}, max(room, _PROBE_TOKENS))):
        return Reasoning(room=room)
    for tried in [room] if room else _ROOMS:
        if (whole := probe({}, limit := tried + max_tokens + _KEY_TOKENS)) is not None:
            break
    else:
        return Reasoning(room=room)
    if answers_at_once({}, whole):
        return Reasoning(room=room)
    for switch in THINKING_OFF:
        if answers_at_once(switch, probe(switch, limit)):
            return Reasoning(switch, room)
    # A server whose first tokens are hidden parses the reasoning out, whatever tags an answer may then hold.
    return Reasoning(room=tried, inline=bool(_UP_TO_THE_ANSWER.match(whole)) and probe({}, FIRST_TOKENS) != "")


def past_own_reasoning(suspect: Suspect, tokenizer: Any, template: PromptTemplate) -> PromptTemplate:
    """Some templates leave it to the model to open its reasoning. `suspect` uses `template`, and shows if it does."""
    if template.chat and template.after_to_reason is None:
        for opening in filter(tokenizer.get_added_vocab().__contains__, REASONING_TAGS):
            scores = suspect.score([(probe, opening) for probe in PROBES])
            if any(score is not None and score > math.log(0.5) for score in scores):
                return with_empty_reasoning(tokenizer, template, opening)
    return template
