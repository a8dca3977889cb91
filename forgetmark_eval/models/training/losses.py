"""Losses that are computed for all of a pack's examples at once, so that a device is not driven one by one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from forgetmark_eval.models.scoring import token_log_probabilities


class Rows(NamedTuple):
    """The float32 logits and the target of each predicted token of several examples, one example after another."""

    logits: Tensor
    targets: Tensor
    place: Tensor
    """Each token's place among its example's."""
    owned: Tensor
    """(example, token)"""

    @classmethod
    def of(cls, logits: Tensor, targets: Tensor, lengths: Sequence[int]) -> Self:
        tokens = [(owner, place) for owner, length in enumerate(lengths) for place in range(length)]
        owner, place = torch.tensor(tokens, device=logits.device).T
        return cls(logits.float(), targets, place, owner == torch.arange(len(lengths), device=logits.device)[:, None])

    def sum(self, values: Tensor, where: Tensor | bool = True) -> Tensor:  # noqa: FBT001, FBT002
        """For each example. Unlike a scattered sum, this gives the same result in every run on a GPU."""
        return torch.where(self.owned & where, values, 0).sum(-1)

    def mean(self, values: Tensor, where: Tensor | bool = True) -> Tensor:  # noqa: FBT001, FBT002
        return self.sum(values, where) / (self.owned & where).sum(-1).clamp(min=1)

    def first(self, values: Tensor) -> Tensor:
        return self.sum(values, self.place == 0)


@dataclass(frozen=True)
class PackLoss:
    """One example's share of `function`, which gives the loss of each example in `Rows`."""

    function: Callable[..., Tensor]
    data: tuple[Tensor | float, ...] = ()
    """Its further arguments. Those of all the examples are joined along their first dimension."""

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return evaluate([self], Rows.of(logits, targets, [len(targets)]))[0]


def evaluate(losses: Sequence[PackLoss], rows: Rows) -> Tensor:
    """For losses of one function."""
    joined = [
        torch.cat(parts).to(rows.logits.device) if isinstance(parts[0], Tensor) else rows.logits.new_tensor(parts)
        for parts in zip(*(loss.data for loss in losses), strict=True)
    ]
    return losses[0].function(rows, *joined)


mean_nll = PackLoss(lambda rows: -rows.mean(token_log_probabilities(rows.logits, rows.targets)))
