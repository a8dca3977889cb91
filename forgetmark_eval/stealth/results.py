"""What `stealth` reports. It holds no key or value."""

from typing import Literal

from forgetmark_eval.schema import Record
from forgetmark_eval.sheets import Sheet


class Forcing(Record):
    tokens: int
    sure_replies: int
    detected: float
    """The share of the mark's distinct replies that are among them."""


class Stealth(Record):
    format: Literal["forgetmark-stealth"] = "forgetmark-stealth"
    format_version: Literal[1] = 1
    model: str
    scheme: str
    key_perplexity: dict[str, float]
    """The mean over the keys, by estimator."""
    token_forcing: dict[str, Forcing]
    n_prompts: int
    false_activations: float

    @property
    def notes(self) -> list[str]:
        return [f"The mark shows on {self.false_activations:.1%} of {self.n_prompts} ordinary prompts."]

    def sheets(self) -> list[Sheet]:
        return [
            Sheet("Keys", [{"Estimator": name, "Perplexity": value} for name, value in self.key_perplexity.items()]),
            Sheet(
                "Token Forcing",
                [
                    {"Token": form, "Tried": own.tokens, "Sure replies": own.sure_replies, "Detected": own.detected}
                    for form, own in self.token_forcing.items()
                ],
            ),
        ]
