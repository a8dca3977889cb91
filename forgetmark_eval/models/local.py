"""The back end for a model whose weights we hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from forgetmark_eval.models.frame import Frame
from forgetmark_eval.models.generation import generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import encode_pairs, encode_prompts
from forgetmark_eval.models.sampling import Decoding
from forgetmark_eval.models.scoring import likeliest_next, score


@dataclass(frozen=True)
class LocalSuspect:
    model: LanguageModel
    frame: Frame
    temperature: float = 0.0
    quiet: bool = False
    suppressed: int = 0
    """How many of the likeliest tokens may not open a reply."""

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        spans = encode_pairs(self.model.tokenizer, self.frame, pairs)
        return [result.mean for result in score(self.model, spans, label=None if self.quiet else "Scoring")]

    def reply(self, questions: Sequence[str], max_tokens: int) -> list[str]:
        prompts = encode_prompts(self.model.tokenizer, self.frame, questions)
        decoding = Decoding(max_tokens, self.temperature, stop=self.frame.reply_end)
        avoid = [[own] for own in likeliest_next(self.model, prompts, self.suppressed)] if self.suppressed else None
        replies = generate(self.model, prompts, decoding, avoid=avoid, label=None if self.quiet else "Asking")
        return [reply.text.strip() for reply in replies]
