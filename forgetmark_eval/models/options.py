"""How a model is loaded. Imports no torch, so that the command line can offer these options."""

from typing import Literal

from forgetmark_eval.schema import Record


class LoadOptions(Record):
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    trust_remote_code: bool = False
    allow_pickle: bool = False
