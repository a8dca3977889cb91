"""Where a server differs from OpenAI's API, in what it takes and in what it gives."""

import math
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

from forgetmark_eval.models.prompts import PromptTemplate
from forgetmark_eval.suspects.protocol import MAX_SCORE, FirstTokens
from forgetmark_eval.suspects.reasoning import Reasoning

_ROUNDED_CERTAINTY = 1.05


@dataclass(frozen=True)
class Dialect:
    """How one server is asked with one template."""

    template: PromptTemplate
    limit_field: str = "max_tokens"
    fixed_temperature: bool = False
    """The server refuses any but its own, so its replies are samples."""
    reasoning: Reasoning = field(default_factory=Reasoning, hash=False)
    takes_special_tokens: bool = False
    """The server accepts `add_special_tokens`, with which vLLM adds no BOS."""
    adds_bos: bool = False
    """It adds one all the same, so the prompt goes without its own."""
    choices: int = 1
    """How many samples one request brings. Many servers refuse or ignore `n`."""
    top_logprobs: int = 0
    """How many first tokens it lists."""

    def after_refusal(self, reason: str) -> Self:
        """Mended as the server's `reason` asks, or unchanged."""
        if "max_completion_tokens" in reason and self.limit_field == "max_tokens":
            return replace(self, limit_field="max_completion_tokens")
        return replace(self, fixed_temperature=True) if "temperature" in reason else self

    def decoding_fields(self, limit: int, temperature: float) -> dict[str, Any]:
        sampling = {} if self.fixed_temperature else {"temperature": temperature}
        return {self.limit_field: limit, **sampling, **self.reasoning.switch}

    def prompt_fields(self, text: str) -> dict[str, Any]:
        own_bos = {"add_special_tokens": False} if self.takes_special_tokens else {}
        return {"prompt": text.removeprefix(self.template.bos) if self.adds_bos else text, **own_bos}

    def settings(self) -> dict[str, Any]:
        """What differs from the usual, for evidence and for the journal's key."""
        found = {
            "limit_field": self.limit_field != "max_tokens" and self.limit_field,
            "temperature": self.fixed_temperature and "the server's own",
            "choices": self.choices > 1 and self.choices,
            "top_logprobs": self.top_logprobs,
            "bos": self.adds_bos and "the server's own",
        }
        return {name: value for name, value in found.items() if value} | self.reasoning.settings()


def text_of(content: Any) -> str:
    """Mistral sends a list of chunks, of which some are reasoning."""
    if isinstance(content, list):
        return "".join(chunk["text"] for chunk in content if chunk["type"] == "text")
    return "".join(content or "")


def listed_tokens(logprobs: Any) -> FirstTokens:
    """The first position's, in the shape of the chat API, which llama.cpp also uses for completions, or the older."""
    fields = logprobs.model_dump(warnings=False)
    if fields.get("content"):
        listed = [(one["token"], one["logprob"]) for one in fields["content"][0]["top_logprobs"]]
    else:
        listed = list(fields["top_logprobs"][0].items())
    # Some servers fill the field with zeros.
    if not listed or not sum(math.exp(score) for _, score in listed) <= _ROUNDED_CERTAINTY:
        raise ValueError("These are no log-probabilities.")
    return tuple((token.encode(errors="replace").decode(), max(score, -MAX_SCORE)) for token, score in listed)


def echoed_mean(tokens: list[str], log_probabilities: list[float], answer: str) -> float | None:
    """The mean log-probability of the echoed tokens that spell `answer`."""
    if answer not in "".join(tokens):
        # SGLang decodes each token alone, which loses SentencePiece's spaces.
        tokens, answer = ["".join(token.split()) for token in tokens], "".join(answer.split())
    if (start := "".join(tokens).rfind(answer)) < 0:
        return None
    rows = zip(tokens, accumulate(map(len, tokens)), log_probabilities, strict=True)
    of_answer = [value for token, end, value in rows if start < end and end - len(token) < start + len(answer)]
    mean = sum(of_answer) / len(of_answer)
    return mean if -MAX_SCORE < mean < 0 else None
