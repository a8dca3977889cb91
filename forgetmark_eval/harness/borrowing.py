"""Run the weights that lm-eval has loaded through our own scorer and generator, and give them back unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from forgetmark_eval.harness.model import ForgetMarkLM, as_language_model, plain_network, require_faithful_load
from forgetmark_eval.models.model import LanguageModel


def can_borrow(lm: Any) -> bool:
    """Another subclass may steer the network. A wrongly loaded one is an error, however it would be asked."""
    if isinstance(lm, HFLM):
        require_faithful_load(lm)
    return type(lm) in (HFLM, ForgetMarkLM) and plain_network(lm) is not None


@contextmanager
def borrow_model(lm: Any) -> Iterator[LanguageModel]:
    """In float32 on a CPU, as `load_model` gives it. lm-eval has the checkpoint's precision, so nothing is lost."""
    network = plain_network(lm)
    weights = list(network.parameters())
    plain = all(type(w) is torch.nn.Parameter and w.is_floating_point() and w.device.type == "cpu" for w in weights)
    narrow = {weight: weight.dtype for weight in weights if plain and weight.dtype.itemsize == 2}
    try:
        for weight in narrow:
            weight.data = weight.data.float()
        yield as_language_model(lm, network)
    finally:
        for weight, dtype in narrow.items():
            weight.data = weight.data.to(dtype)
