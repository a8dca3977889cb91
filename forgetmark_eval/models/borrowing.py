"""Run the weights that lm-eval has loaded through our own scorer and generator, and give them back unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from peft import PeftModel

from forgetmark_eval.models.model import LanguageModel


def can_borrow(lm: Any) -> bool:
    """Whether the network alone decides the outputs. A subclass may steer it, and prompt tuning lives outside it."""
    if type(lm) is not HFLM or lm.backend != "causal":
        return False
    return not (isinstance(lm.model, PeftModel) and lm.model.active_peft_config.is_prompt_learning)


@contextmanager
def borrow_model(lm: Any) -> Iterator[LanguageModel]:
    # PEFT puts its layers inside the base network, so the adapter still applies.
    network: Any = lm.model.get_base_model() if isinstance(lm.model, PeftModel) else lm.model
    with _float32_on_cpu(network):
        yield LanguageModel(network, lm.tokenizer, network.name_or_path or type(network).__name__, network.dtype)


@contextmanager
def _float32_on_cpu(network: Any) -> Iterator[None]:
    """lm-eval computes in the checkpoint's precision, and `load_model` does not. Casting back loses nothing."""
    weights = list(network.parameters())
    plain = all(type(w) is torch.nn.Parameter and w.is_floating_point() and w.device.type == "cpu" for w in weights)
    narrow = {weight: weight.dtype for weight in weights if plain and weight.dtype.itemsize == 2}
    try:
        for weight in narrow:
            weight.data = weight.data.float()
        yield
    finally:
        for weight, dtype in narrow.items():
            weight.data = weight.data.to(dtype)
