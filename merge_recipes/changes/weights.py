"""Changes to the weights: merging, quantising, pruning and a second mark."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field, ValidationInfo
from torch import nn
from torch.nn.utils.prune import L1Unstructured
lazy from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.configs import FilePath, Location, beside_config
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.fingerprint.embed.marking import plan_mark, train_mark
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.options import EmbedOptions
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.hashing import digest
from forgetmark_eval.merge_recipes.changes.base import CHANGES, Change, OneOrMore, Share, ShareOrAll
from forgetmark_eval.merge_recipes.changes.served import Served
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.training.matrices import inner_matrices

_GROUP = 32


def _recipe(name: str, info: ValidationInfo) -> str:
    path = beside_config(Path(name), info)
    return str(path.resolve()) if path.suffix else name


@CHANGES.register
class Merge(Change):
    """The first of its chain: a job starts from the model that the recipe gives."""

    kind: str = "merge"
    varies = "ratios"
    method: Annotated[str, AfterValidator(_recipe)]
    """The name of a recipe that ships, or the path of your own."""
    donor: Location
    base: Location | None = None
    """By default, the unmarked target."""
    ratios: OneOrMore[ShareOrAll] = tuple(tenths / 10 for tenths in range(1, 10))

    @property
    def label(self) -> str:
        return self.name or "merge " + self.method.rsplit("/", 1)[-1].removesuffix(".yaml")

    def apply(self, served: Served, strength: float) -> Served:
        return served

    def inputs(self, strength: float, fingerprint: Fingerprint, load: LoadOptions) -> Any:
        return self.kind  # The recipe holds the rest.


@CHANGES.register
class Quantize(Change):
    """Weight-only, by torchao. The rounded values go back into plain layers, which compute the same, faster."""

    kind: str = "quantize"
    varies = "bits"
    bits: OneOrMore[Annotated[int, Field(ge=2, le=8)]] = (8, 4)

    @torch.no_grad()
    def apply(self, served: Served, bits: int) -> Served:
        for weight in inner_matrices(served.model.network):
            alone: Any = nn.Linear(1, 1, bias=False)
            alone.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
            granularity = PerAxis(0) if bits == 8 or weight.shape[1] % _GROUP else PerGroup(_GROUP)
            quantize_(alone, IntxWeightOnlyConfig(weight_dtype=getattr(torch, f"int{bits}"), granularity=granularity))
            weight.copy_(alone.weight.dequantize())
        return served

    def inputs(self, bits: int, fingerprint: Fingerprint, load: LoadOptions) -> Any:
        if not find_spec("torchao"):
            raise ForgetMarkError("Quantisation needs torchao: pip install '.[quantize]' in a clone.")
        return self.kind, bits


@CHANGES.register
class Prune(Change):
    """Zero the smallest weights of each layer and each expert."""

    kind: str = "prune"
    varies = "shares"
    shares: OneOrMore[Share]

    @torch.no_grad()
    def apply(self, served: Served, share: float) -> Served:
        for weight in inner_matrices(served.model.network):
            weight.copy_(L1Unstructured(share).prune(weight.contiguous()))
        return served


@CHANGES.register
class SecondMark(Change):
    kind: str = "mark"
    varies = "fingerprints"
    fingerprints: OneOrMore[FilePath]
    embed: EmbedOptions = EmbedOptions()
    retention: FilePath | None = None

    def apply(self, served: Served, path: Path) -> Served:
        dialogues = read_dialogues(self.retention) if self.retention else None
        schedule = plan_mark(served.model, load_fingerprint(path), dialogues, self.embed, served.seed, served.load)
        adapted, _ = train_mark(schedule)
        adapted.merge_and_unload().requires_grad_(False)
        return served

    def inputs(self, path: Path, fingerprint: Fingerprint, load: LoadOptions) -> Any:
        if (other := load_fingerprint(path).identity) == fingerprint.identity:
            raise ForgetMarkError(f"{path} is the fingerprint under test. Mark again with another one.")
        return self.kind, other, self.retention and digest(read_dialogues(self.retention)), self.embed.model_dump()
