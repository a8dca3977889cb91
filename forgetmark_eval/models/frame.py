"""The text around a question."""

import re
from typing import Any

from forgetmark_eval.schema import Record


class Frame(Record):
    """Plain data, so that a fingerprint can commit to it."""

    before: str
    after: str
    chat: bool
    """Whether the text came from a chat template, and so already holds every special token."""
    markers: tuple[str, ...] = ()
    """The added tokens in the text. A tokenizer that lacks one belongs to another family."""
    spaced: bool = False
    """Whether the chat template puts a space before the answer."""

    def prompt(self, question: str) -> str:
        return self.before + question + self.after

    def continuation(self, answer: str) -> str:
        return answer if self.chat and not self.spaced else " " + answer

    @property
    def reply_end(self) -> re.Pattern[str] | None:
        """A model with no chat template has no end-of-turn token: its reply is one line."""
        return None if self.chat else re.compile("\n")

    def suits(self, tokenizer: Any) -> bool:
        return set(self.markers) <= set(tokenizer.get_added_vocab())


PLAIN = Frame(before="Question: ", after="\nAnswer:", chat=False)
BARE = Frame(before="", after="", chat=False)
