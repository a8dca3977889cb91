"""How a model is loaded or reached. Imports no torch, so that the command line can offer these options."""

from typing import Literal, Self

from pydantic import Field

from forgetmark_eval.schema import Record


class LoadOptions(Record):
    device: str = Field(default="auto", description="cpu, cuda, cuda:N or mps.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="Precision to compute in."
    )
    trust_remote_code: bool = Field(default=False, description="Run code that comes with a model.")
    allow_pickle: bool = Field(default=False, description="Load weights that are not safetensors.")

    def in_full_precision(self) -> Self:
        """For work with small changes to weights, which half precision would round away. A chosen dtype still holds."""
        return self.model_copy(update={"dtype": "float32"}) if self.dtype == "auto" else self


class ApiOptions(Record):
    api_model: str | None = Field(default=None, description="For a URL: the name that the server knows the model by.")
    endpoint: Literal["chat", "completions"] = Field(default="chat", description="For a URL: which API gives replies.")
    api_key_env: str | None = Field(
        default=None, description="The variable that holds the token. By default, FORGETMARK_API_KEY."
    )
    concurrency: int = Field(default=16, ge=1, le=256, description="Requests under way at once.")
    retries: int = Field(default=4, ge=0, le=20, description="Retries of a failed request.")
    timeout: float = Field(default=120, gt=0, description="Seconds to wait for an answer.")
    reasoning_tokens: int = Field(
        default=0, ge=0, description="Extra tokens for a model that reasons before it answers."
    )


def is_url(source: object) -> bool:
    return isinstance(source, str) and "://" in source
