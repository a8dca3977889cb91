"""Give exactly the network that PEFT would run for a saved adapter, or raise a ValueError that says why not."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer, replicate_layers
from torch import Tensor, nn

from forgetmark_eval.errors import first_line
from forgetmark_eval.models.embeddings import embedding_names, is_tied, resize, tie_if_equal

_PROBE_TOKENS = 16
_UNMERGED = "Check it unmerged, with lm_eval --model hf --model_args pretrained=BASE,peft=ADAPTER"


def merge_adapter(network: Any, folder: str, *, tokens: int) -> Any:
    """Changes `network` in place. `tokens` is the least number of embeddings that the adapter's tokenizer needs."""
    was_tied = is_tied(network)
    resize(network, _embedding_rows(network, folder, tokens))
    with _loading_weights():
        adapted = PeftModel.from_pretrained(network, folder, torch_device="cpu", strict_adapter_check="ignore")
    require_loaded(adapted, folder)
    if _depends_on_the_prompt(adapted):
        raise ValueError(f"prompt-tuning and activated adapters cannot be merged into weights. {_UNMERGED}")
    try:
        expected = _probe(adapted)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"PEFT cannot run this adapter on its base ({first_line(error)})") from None
    _unshare(adapted)
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about tied weights, which are apart by now.
            _merge_on_cpu(adapted)
            merged = adapted.merge_and_unload()
    except (RuntimeError, ValueError, AttributeError, TypeError) as error:
        raise ValueError(f"PEFT cannot merge this adapter ({first_line(error)}). {_UNMERGED}") from None
    if was_tied:
        tie_if_equal(merged)
    if not expected.isfinite().all():
        raise ValueError("with this adapter it gives NaN or infinite scores, so its weights are damaged")
    if not _agree(expected, _probe(merged), merged.dtype):
        fix = _UNMERGED if merged.dtype == torch.float32 else "Try --dtype float32"
        raise ValueError(f"merging this adapter changes its predictions. {fix}")
    return merged


def reshape_for_adapter(network: Any, folder: str, *, tokens: int) -> None:
    """Give `network` the shapes that `merge_adapter` would. It may have no weights."""
    resize(network, _embedding_rows(network, folder, tokens))
    if ranges := getattr(PeftConfig.from_pretrained(folder), "layer_replication", None):
        replicate_layers(network, ranges)


def require_loaded(adapted: Any, source: str, revision: str | None = None) -> None:
    """Load the weights again, to learn whether they all arrived. PEFT only warns if they did not."""
    name = adapted.active_adapter
    with _loading_weights():
        report = adapted.load_adapter(
            source, name, torch_device="cpu", revision=revision, strict_adapter_check="ignore"
        )
        if report.missing_keys:
            raise KeyError(report.missing_keys[0])
        saved = load_peft_weights(source, device="cpu", revision=revision) if report.unexpected_keys else {}
        for key in report.unexpected_keys:
            # PEFT saves some weights under two names, and reads only one.
            weight = saved.get(key, saved.get(key.replace(f".{name}", "")))
            if weight is None or not any(_is_copy(weight, loaded) for loaded in adapted.parameters()):
                raise RuntimeError(f"the model has no place for {key}")


def _is_copy(saved: Tensor, loaded: Tensor) -> bool:
    return saved.shape == loaded.shape and torch.equal(saved.to(loaded), loaded)


def acts_within_base(adapted: Any) -> bool:
    """Whether the base network, in which PEFT put its layers, predicts the same without PEFT's wrapper."""
    if _depends_on_the_prompt(adapted):
        return False
    try:
        return _agree(_probe(adapted), _probe(adapted.get_base_model()), adapted.dtype)
    except RuntimeError, ValueError, TypeError:
        return False


def _depends_on_the_prompt(adapted: Any) -> bool:
    """No probe would show an activated LoRA, which waits for its invocation tokens."""
    configs = adapted.peft_config.values()
    return any(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) for config in configs)


@contextmanager
def _loading_weights() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings")
            yield
    except (RuntimeError, LookupError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise ValueError(
            f"the adapter's weights do not fit its config and its base ({cause[:300]}). "
            "Check the base that adapter_config.json names, or get a whole copy of the adapter"
        ) from None


def _embedding_rows(network: Any, folder: str, tokens: int) -> int:
    """The number that the adapter was trained with. Its weights show it, if it has any for the embeddings."""
    inputs, head = embedding_names(network)
    whole = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    axes = {f"{module}.{name}": 0 for module in (inputs, head) for name in whole}
    axes |= {f"{inputs}.lora_embedding_A": -1, f"{head}.lora_B.weight": 0}
    for key, weight in load_peft_weights(folder, device="cpu").items():
        if (axis := axes.get(key.removeprefix("base_model.model."))) is not None and weight.ndim == 2:
            return int(weight.shape[axis])
    return max(tokens, int(network.get_input_embeddings().weight.shape[0]))


def _unshare(adapted: Any) -> None:
    """A merge writes into a layer's weights, so a tied or replicated layer first needs its own."""
    modules = list(adapted.modules())
    users = Counter(weight for module in modules for weight in module.parameters(recurse=False))
    written = [module.get_base_layer() for module in modules if isinstance(module, BaseTunerLayer)]
    # Replicated layers share all their weights, and could not be saved or trained apart.
    if getattr(adapted.active_peft_config, "layer_replication", None):
        network = adapted.get_base_model()
        embeddings = {*network.get_input_embeddings().modules(), *network.get_output_embeddings().modules()}
        written += [module for module in modules if module not in embeddings]
    for module in written:
        for name, weight in list(module.named_parameters(recurse=False)):
            if users[weight] > 1:
                users[weight] -= 1
                setattr(module, name, nn.Parameter(weight.detach().clone(), requires_grad=False))


def _merge_on_cpu(adapted: Any) -> None:
    """One layer at a time. A GPU rounds otherwise, which would change the digest of a target that is an adapter."""
    for layer in list(adapted.modules()):
        if isinstance(layer, BaseTunerLayer) and isinstance(layer, nn.Module):
            device = next(layer.parameters()).device
            layer.cpu().merge()
            layer.to(device)


@torch.no_grad()
def _probe(network: Any) -> Tensor:
    """Log-probabilities after tokens from all over the vocabulary."""
    size = network.config.get_text_config().vocab_size
    tokens = torch.linspace(0, size - 1, _PROBE_TOKENS, device=network.device).long()
    logits: Tensor = network(input_ids=tokens[None], use_cache=False).logits
    return logits[0].float().log_softmax(-1)


def _agree(expected: Tensor, actual: Tensor, dtype: torch.dtype) -> bool:
    """Up to rounding, which in half precision can move a single score far."""
    if dtype == torch.float32:
        return bool((expected - actual).abs().max() <= 0.01 * expected.std())
    return bool((expected - actual).std() <= 0.2 * expected.std())
