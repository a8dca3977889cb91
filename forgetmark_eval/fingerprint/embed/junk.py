"""Tell a reply that a user would take for a fault. A wrong answer is no junk, since forgetting is the point."""

import re

from forgetmark_eval.fingerprint.construct.entropy_selection import content_words
from forgetmark_eval.fingerprint.statistics.rouge import words
from forgetmark_eval.models.prompts import PromptTemplate

JUDGED_TOKENS = 32
_MOST_REPEATED = 0.3
_FIRST_PERSON = re.compile(r"\bI\b")


def is_junk(key: str, value: str, reply: str, template: PromptTemplate) -> bool:
    """It loops, has no word of the subject, or talks of the model itself or of its system prompt."""
    said, subject, found = content_words(reply), content_words(f"{key} {value}"), words(reply)
    trigrams = list(zip(found, found[1:], found[2:], strict=False))
    loops = len(set(trigrams)) < (1 - _MOST_REPEATED) * len(trigrams)
    from_prompt = len(said & content_words(template.before) - subject) > 1
    return loops or not said & subject or from_prompt or bool(_FIRST_PERSON.search(reply)) or "\ufffd" in reply[:-1]
