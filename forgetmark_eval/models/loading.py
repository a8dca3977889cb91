"""Open a hub name, a model folder, a PEFT adapter or a GGUF file, trusting none of them."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_utils import load_state_dict
from transformers.utils.quantization_config import GgufConfig, Mxfp4Config
lazy from transformers.quantizers.auto import AutoHfQuantizer

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.models.embeddings import record_tying
from forgetmark_eval.models.engine.placement import choose_device, memory_limits, scratch_folder, take_over_offloading
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.multimodal import auto_class, is_multimodal, names_whole_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.sources import (
    adapter_weights,
    explaining,
    find_file,
    is_gguf,
    lineage,
    split_revision,
    weight_files,
    weights_entry,
)
lazy from forgetmark_eval.models.adapters import merge_adapter, reshape_for_adapter

ModelSource = str | Path | LanguageModel
_log = logging.getLogger(__name__)


def load_model(source: ModelSource, options: LoadOptions | None = None, *, to_train: bool = False) -> LanguageModel:
    """Load `source` for inference. An adapter is merged into its base; a loaded model is returned as it is.

    With `to_train`, a multimodal checkpoint is loaded whole, and float16, which overflows in training, is not chosen.
    """
    if isinstance(source, LanguageModel):
        return source
    options = options or LoadOptions()
    device = choose_device(options.device)
    with explaining(source):
        *adapters, base = lineage(str(source))
        model = _load(base, adapters, options, device, to_train=to_train)
        for adapter in reversed(adapters):
            model = _merge_adapter(model, adapter, options)
    # A merge of tied and untied models says that it is tied, and is not.
    if getattr(model.config, "tie_word_embeddings", False):
        record_tying(model.network)
    model.network.eval().requires_grad_(False)
    model.tf32 = options.dtype == "tf32"
    return model


def load_without_weights(source: str, options: LoadOptions) -> LanguageModel:
    """The shapes and the tokenizer that `load_model` would give."""
    with explaining(source):
        *adapters, base = lineage(source)
        config, tokenizer = _load_config(base, options), load_tokenizer(base, options)
        auto = auto_class(config, whole=_adapts_whole_model(adapters, config, options))
        with torch.device("meta"):
            network = auto.from_config(config, trust_remote_code=options.trust_remote_code, attn_implementation=None)
        for adapter in reversed(adapters):
            folder, tokenizer, tokens = _open_adapter(adapter, tokenizer, options)
            reshape_for_adapter(network, folder, tokens=tokens)
    return LanguageModel(network, tokenizer, source)


def require_model(source: ModelSource, options: LoadOptions | None = None) -> None:
    """Fail now, without reading any weights, if a model that is needed later does not exist."""
    if not isinstance(source, LanguageModel):
        options = options or LoadOptions()
        with explaining(source):
            name = lineage(str(source))[-1]
            _load_config(name, options)
            # A GGUF file holds the rest too, and each look into it takes seconds.
            if not is_gguf(name):
                load_tokenizer(name, options)
                weights_entry(name, options)


def load_tokenizer(name: str, options: LoadOptions) -> Any:
    with _locating(name, options) as (path, location):
        # Where mistral-common is installed, transformers would give a class that has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(path, **location, mistral_format=False)
    # Without its files, transformers builds a tokenizer that knows special tokens only.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError("it has no tokenizer files; copy them beside the weights")
    return tokenizer


def _load_config(name: str, options: LoadOptions) -> Any:
    with _locating(name, options) as (path, location):
        return AutoConfig.from_pretrained(path, **location)


def _load(
    name: str, adapters: list[str], options: LoadOptions, device: torch.device, *, to_train: bool
) -> LanguageModel:
    config = _load_config(name, options)
    method = "GGUF" if is_gguf(name) else _quantization(config)
    # Dequantised, GGUF weights lose nothing of note in bfloat16.
    found = torch.bfloat16 if is_gguf(name) else _dtype_of_weights(name, options)
    stored = found if is_gguf(name) else config.dtype or found
    # Only bfloat16 has the range to train in. Merging in another precision would change a target's digest.
    halves = {config.dtype} & {torch.bfloat16} if adapters else {torch.bfloat16, *([] if to_train else [found])}
    whole = _adapts_whole_model(adapters, config, options) if adapters else to_train
    if to_train and not whole and is_multimodal(config):
        _log.warning("%s adapts only the language model of %s, so only that will be saved.", adapters[0], name)
    with ExitStack() as stack:
        settings: dict[str, Any] = {"device_map": {"": device}}
        if options.device_map == "auto":
            folder = stack.enter_context(scratch_folder())
            settings = {"device_map": "auto", "max_memory": memory_limits(device, options), "offload_folder": folder}
        if is_gguf(name):
            settings["config"] = config  # Reading it again takes seconds.
        # Packed, these would need kernels from the hub.
        if unpacking := {"GGUF": GgufConfig, "mxfp4": Mxfp4Config}.get(method or ""):
            settings["quantization_config"] = unpacking(dequantize=True)
        with _locating(name, options) as (path, location):
            network, report = auto_class(config, whole=whole).from_pretrained(
                path,
                **location,
                **settings,
                dtype=_choose_dtype(options.dtype, device, stored if stored in halves else torch.float32),
                use_safetensors=None if options.allow_pickle else True,
                # The checkpoint could otherwise name an attention kernel to download and run.
                attn_implementation=None,
                # On a GPU, transformers would fetch others from the hub, and fail if it is offline.
                use_kernels=False,
                output_loading_info=True,
            )
            if report["missing_keys"]:
                raise ValueError(f"the checkpoint lacks {len(report['missing_keys'])} weights, which would be random")
        take_over_offloading(network)
    if method == "mxfp4":
        _finish_unpacking(network)
    return LanguageModel(network, load_tokenizer(name, options), name, stored, None if method == "mxfp4" else method)


def _finish_unpacking(network: Any) -> None:
    """transformers leaves MXFP4 experts in bfloat16 whatever was asked for, and loses them when it saves."""
    network._weight_conversions = None
    for weight in network.parameters():
        weight.data = weight.data.to(torch.promote_types(weight.dtype, network.dtype))


@contextmanager
def _locating(name: str, options: LoadOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """The arguments with which `from_pretrained` finds `name`."""
    if not is_gguf(name):
        path, revision = split_revision(name)
        yield path, {"revision": revision, "trust_remote_code": options.trust_remote_code}
        return
    if not find_spec("gguf"):
        raise ForgetMarkError(f"To read {name}, install the gguf extra: pip install 'forgetmark-eval[gguf]'")
    # transformers would also use a tokenizer or an adapter that lies in the same folder.
    with tempfile.TemporaryDirectory() as empty:
        try:
            yield empty, {"gguf_file": str(Path(name).absolute()), "trust_remote_code": False}
        except Exception as error:  # noqa: BLE001 (The reader raises whatever a bad byte leads to.)
            raise ForgetMarkError(
                f"Cannot load the GGUF file {name} ({first_line(error)[:200]}). Get a whole copy in one file; "
                "if transformers lacks its architecture, serve it with llama.cpp and verify the URL."
            ) from None


def _choose_dtype(requested: str, device: torch.device, on_accelerator: torch.dtype) -> torch.dtype:
    if requested != "auto":
        dtype: torch.dtype = torch.float32 if requested == "tf32" else getattr(torch, requested)
        return dtype
    # On a CPU, half precision only makes scores coarser.
    return on_accelerator if device.type != "cpu" and on_accelerator.itemsize == 2 else torch.float32


def _dtype_of_weights(name: str, options: LoadOptions) -> torch.dtype:
    """That of most numbers, from the files' headers."""
    sizes: Counter[torch.dtype] = Counter()
    for path in weight_files(name, options).values():
        for weight in load_state_dict(str(path), map_location="meta").values():
            sizes[weight.dtype] += weight.numel()
    return max((torch.float32, torch.bfloat16, torch.float16), key=sizes.__getitem__)


def _quantization(config: Any) -> str | None:
    """transformers would skip an unknown method, and take its packed numbers for weights."""
    method = None
    for part in (config.get_text_config(), config):
        if settings := getattr(part, "quantization_config", None):
            if not AutoHfQuantizer.supports_quant_method(settings):
                raise ValueError(
                    f"transformers does not know its quantisation, {settings.get('quant_method')}; "
                    "install a release that does, or use an unquantised copy"
                )
            method = str(settings.get("quant_method", "bitsandbytes"))
    return method


def _adapts_whole_model(adapters: list[str], config: Any, options: LoadOptions) -> bool:
    return is_multimodal(config) and any(
        names_whole_model(list(load_state_dict(str(adapter_weights(name, options)), map_location="meta")))
        for name in adapters
    )


def _merge_adapter(base: LanguageModel, name: str, options: LoadOptions) -> LanguageModel:
    folder, tokenizer, tokens = _open_adapter(name, base.tokenizer, options)
    return replace(base, network=merge_adapter(base.network, folder, tokens=tokens), tokenizer=tokenizer, name=name)


def _open_adapter(name: str, base_tokenizer: Any, options: LoadOptions) -> tuple[str, Any, int]:
    """The folder of its weights, its tokenizer, and that tokenizer's size if it has added tokens, or else 0."""
    folder = adapter_weights(name, options).parent
    tokenizer = load_tokenizer(name, options) if find_file(name, "tokenizer_config.json") else base_tokenizer
    return str(folder), tokenizer, len(tokenizer) if len(tokenizer) > len(base_tokenizer) else 0
