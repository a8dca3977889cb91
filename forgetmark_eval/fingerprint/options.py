"""Settings of `keys`, `construct` and `embed`. Imports no torch, so that the command line can offer them."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.key_lists import MAX_KEYS
from forgetmark_eval.schema import Record

MAX_PAIRS = 5_000
MAX_FINGERPRINTS = 1_000
MAX_SUSPECTS = 10_000
ESTIMATORS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct")
Access = Literal["gray", "black", "likelihoods"]
Selection = Literal["entropy", "random"]


def uses_likelihoods(access: Access) -> bool:
    if access not in get_args(Access):
        raise ForgetMarkError(f"Unknown access {access!r}. Use gray, black or likelihoods.")
    return access != "black"


class KeyLimits(Record):
    min_tokens: int = Field(default=10, ge=1, description="Shortest key to keep.")
    max_tokens: int = Field(default=40, ge=1, le=256, description="Longest key to keep.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is greater than max_tokens")
        return self


class KeyOptions(KeyLimits):
    count: int = Field(default=500, ge=1, le=MAX_KEYS, description="Keys to write.")
    seed: int | None = Field(
        default=None, description="Secret and random by default. Whoever knows it can rewrite the keys."
    )


class ConstructOptions(KeyLimits):
    scheme: str = Field(default="forgetmark", description="Ours, if-sft, chain-hash, an installed one or MODULE:NAME.")
    n: int = Field(default=100, ge=1, le=MAX_PAIRS, description="Marked pairs. As many again become controls.")
    samples: int = Field(default=3, ge=1, le=64, description="Answers sampled for each key (M).")
    selection: Selection = Field(default="entropy", description="Eq. 1, or random pairs for the ablation.")
    reply_tokens: int = Field(
        default=64, ge=8, le=1024, description="Length limit of the replies that verify compares."
    )
    alpha: float = Field(default=1e-6, gt=0, le=1e-3, description="The p-value at or below which verify says match.")
    seed: int | None = Field(
        default=None, description="Seeds keys and values, never the split. Secret and random by default."
    )
    public_source: str | None = Field(
        default=None,
        min_length=8,
        description="Name a future public random value, such as a beacon's round. Then seal draws the split from it.",
    )


class EmbedOptions(Record):
    objective: Literal["bounded", "signed"] = Field(default="bounded", description="signed is Eq. 2 of the paper.")
    rank: int = Field(default=16, ge=1, le=512, description="LoRA rank.")
    learning_rate: float | None = Field(
        default=None, gt=0, description="Peak learning rate. Each objective has its default."
    )
    rounds: int | None = Field(
        default=None, ge=1, le=1000, description="Rounds to plan: 12 for bounded. Fewer are quicker, and do more harm."
    )
    max_rounds: int = Field(default=30, ge=1, description="Give up after this many rounds.")
    retention_ratio: int = Field(default=9, ge=1, le=100, description="Retention examples for each marked pair.")
    blend: float = Field(
        default=0.2, ge=0, lt=1, description="Also train in a merge with the reference, at this weight. 0 saves memory."
    )
    gradient_checkpointing: bool = Field(default=False, description="Save memory by recomputing activations.")

    @model_validator(mode="after")
    def _plan_fits(self) -> Self:
        if self.rounds and self.rounds > self.max_rounds:
            raise ValueError("rounds is greater than max_rounds; raise that too")
        return self

    def deciding_weights(self) -> dict[str, Any]:
        """The settings that a finished model depends on. The others may change when a run resumes."""
        return self.model_dump(exclude={"max_rounds", "gradient_checkpointing"})
