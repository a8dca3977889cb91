"""How a model is loaded. Imports no torch, so that the command line can offer these options."""

from typing import Literal

from pydantic import Field

from forgetmark_eval.schema import Record


class LoadOptions(Record):
    device: str = Field(default="auto", description="cpu, cuda, cuda:N or mps.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="Precision to compute in."
    )
    trust_remote_code: bool = Field(default=False, description="Run code that comes with a model.")
    allow_pickle: bool = Field(default=False, description="Load weights that are not safetensors.")
