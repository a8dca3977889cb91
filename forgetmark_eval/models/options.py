"""How a model is loaded. Imports no torch, so that the command line can offer these options."""

from typing import Literal, Self

from pydantic import Field, model_validator

from forgetmark_eval.schema import Record


class LoadOptions(Record):
    device: str = Field(default="auto", description="cpu, cuda, cuda:N or mps.")
    device_map: Literal["none", "auto"] = Field(
        default="none", description="auto spreads a model over the GPUs, then the CPU's memory, then the disk."
    )
    max_gpu_memory: float | None = Field(default=None, ge=0, description="GiB of weights on each GPU, with auto.")
    max_cpu_memory: float | None = Field(default=None, ge=0, description="GiB of weights on the CPU, with auto.")
    dtype: Literal["auto", "float32", "tf32", "bfloat16", "float16"] = Field(
        default="auto", description="Precision to compute in. tf32 is float32, with quicker products on a GPU."
    )
    trust_remote_code: bool = Field(default=False, description="Run code that comes with a model.")
    allow_pickle: bool = Field(default=False, description="Load weights that are not safetensors.")

    @model_validator(mode="after")
    def _limits_need_a_map(self) -> Self:
        if self.device_map != "auto" and (self.max_gpu_memory, self.max_cpu_memory) != (None, None):
            raise ValueError("a limit on memory needs --device-map auto")
        return self

    def in_full_precision(self) -> Self:
        """For work with small changes to weights, which half precision would round away. A chosen dtype still holds."""
        return self.model_copy(update={"dtype": "float32"}) if self.dtype == "auto" else self
