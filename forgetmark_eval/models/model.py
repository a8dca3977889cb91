"""A network with its tokenizer."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.models.engine.attention import packing_limit
from forgetmark_eval.models.engine.placement import execution_device
from forgetmark_eval.models.multimodal import identifying_weights


@dataclass(eq=False)
class LanguageModel:
    network: Any
    """A transformers causal model."""
    tokenizer: Any
    name: str
    stored_dtype: torch.dtype = torch.float32
    """The precision of the checkpoint, which may differ from the one we compute in."""
    quantization: str | None = None
    """How the checkpoint is quantised, if we could not write it back."""
    tf32: bool = False
    """Whether a GPU may round the factors of float32 products to 10 bits, which its matrix units need."""

    @property
    def device(self) -> torch.device:
        return execution_device(self.network)

    @property
    def config(self) -> Any:
        return self.network.config.get_text_config()

    @cached_property
    def context_length(self) -> int:
        return int(getattr(self.config, "max_position_embeddings", None) or self.tokenizer.model_max_length)

    @cached_property
    def packing_limit(self) -> int:
        """The longest sequence that may take the shared-prefix path; 0 if the architecture cannot."""
        return packing_limit(self.network)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder
        return frozenset(self.tokenizer.all_special_ids) | {index for index, token in added.items() if token.special}

    @cached_property
    def start_id(self) -> int:
        """The token that stands before a text. Models with no BOS separate documents with EOS."""
        return int(self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def require_fits(self, length: int) -> None:
        if length > self.context_length:
            raise ForgetMarkError(
                f"A text of {length} tokens does not fit the {self.context_length}-token context of {self.name}. "
                "Use shorter texts."
            )

    def require_embedded(self, sequences: Iterable[Sequence[int]]) -> None:
        largest = max((max(tokens, default=0) for tokens in sequences), default=0)
        if largest >= self.config.vocab_size:
            raise ForgetMarkError(
                f"The tokenizer of {self.name} gives the token id {largest}, and the model has embeddings for only "
                f"{self.config.vocab_size} tokens. Restore the tokenizer that it was trained with, or resize them."
            )

    def require_unrounded(self) -> None:
        """A target is trained and saved, so its weights must be the original ones."""
        if self.quantization:
            raise ForgetMarkError(
                f"{self.name} is quantised ({self.quantization}), so it could not be saved with a mark. "
                "Mark the model that it was made from, and quantise that afterwards."
            )
        if self.network.dtype not in (torch.float32, self.stored_dtype):
            raise ForgetMarkError(
                f"{self.name} is stored in {self.stored_dtype}, and {self.network.dtype} would round its weights. "
                "Leave --dtype unset."
            )

    def identity(self) -> str:
        """A digest of the weights, the same whether they were loaded in float32 or bfloat16."""
        hasher = hashlib.sha256()
        with ThreadPoolExecutor(1) as thread:
            hashing = thread.submit(hasher.update, b"")
            for name, weight in sorted(identifying_weights(self.network).items()):
                # One weight is fetched while the one before is hashed.
                fetched = weight.detach().to(torch.bfloat16).cpu().flatten().view(torch.uint8).numpy()
                hashing.result()
                hasher.update(name.encode())
                hashing = thread.submit(hasher.update, fetched.data)
            hashing.result()
        return hasher.hexdigest()
