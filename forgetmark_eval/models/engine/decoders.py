"""Two ways to feed chosen tokens back into a network: our own key-value store, or transformers' `generate`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import GenerationConfig

from forgetmark_eval.models.engine.attention import TreeLayout, custom_attention, run_with_layout, steady_attention
from forgetmark_eval.models.engine.forward import logits_at, pack_inputs
from forgetmark_eval.models.engine.packing import Pack
from forgetmark_eval.models.model import LanguageModel

Advance = Callable[[Tensor, list[int]], list[int | None]]
"""Given logits for some prompts, by index, returns the next token of each, or None where the reply has ended."""


class _Store:
    """Keys and values, written in place. The live rows come first, so a finished reply costs nothing more."""

    def __init__(self, rows: int, capacity: int) -> None:
        self._shape = rows, capacity
        self._layers: list[tuple[Tensor, Tensor]] = []
        self._next = 0

    def rewind(self) -> None:
        self._next = 0

    def write(self, rows: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store (tokens, heads, head size) tensors in the next layer, and return that layer."""
        if self._next == len(self._layers):
            size, capacity = self._shape
            keys, values = (new.new_zeros(size, new.shape[1], capacity, new.shape[2]) for new in (key, value))
            self._layers.append((keys, values))
        keys, values = self._layers[self._next]
        self._next += 1
        keys[rows, :, positions], values[rows, :, positions] = key, value
        return keys, values

    def move(self, moves: dict[int, int], length: int) -> None:
        """To each row from another."""
        destinations, sources = torch.tensor([*moves.items()], device=self._layers[0][0].device).T
        for layer in self._layers:
            for tensor in layer:
                tensor[destinations, :, :length] = tensor[sources, :, :length]


class _Prefill(TreeLayout):
    def __init__(self, pack: Pack, device: torch.device, store: _Store) -> None:
        super().__init__(pack, device)
        paths = zip(pack.members, pack.paths, strict=True)
        slots = [(member, depth, node) for member, path in paths for depth, node in enumerate(path)]
        self._rows, self._positions, self._nodes = torch.tensor(slots, device=device).T
        self._store = store
        store.rewind()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = (new[0].transpose(0, 1).index_select(0, self._nodes) for new in (key, value))
        self._store.write(self._rows, self._positions, keys, values)
        return super().attend(query, key, value, scale)


class _Step:
    def __init__(self, lengths: list[int], device: torch.device, store: _Store) -> None:
        self.positions = torch.tensor(lengths, device=device)
        self._rows = torch.arange(len(lengths), device=device)
        self._visible = (torch.arange(max(lengths) + 1, device=device) <= self.positions[:, None])[:, None, None]
        self._store = store
        store.rewind()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        layer = self._store.write(self._rows, self.positions, key[:, :, 0], value[:, :, 0])
        rows, heads = query.shape[:2]
        keys, values = (tensor[:rows, :, : self._visible.shape[-1]] for tensor in layer)
        # Heads that share keys pose as several queries of one head, so those keys are read once.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[-1])
        result = scaled_dot_product_attention(grouped, keys, values, attn_mask=self._visible, scale=scale)
        return result.reshape(rows, heads, 1, -1)


class _Branch(NamedTuple):
    """Replies that are the same so far. They take one row, and are computed once."""

    owners: list[int]
    row: int
    """The row that holds its keys and values."""
    length: int
    token: int = 0
    """The next one to feed."""


def decode_packed(model: LanguageModel, prompts: Sequence[tuple[int, ...]], max_tokens: int, advance: Advance) -> None:
    device, owners_of = model.device, defaultdict[tuple[int, ...], list[int]](list)
    for owner, prompt in enumerate(prompts):
        owners_of[prompt].append(owner)
    distinct, store, branches = list(owners_of), _Store(len(prompts), max(map(len, prompts)) + max_tokens), []
    for pack in pack_inputs(model, distinct, list(map(len, owners_of.values()))):
        with logits_at(model, pack, [path[-1] for path in pack.paths], _Prefill(pack, device, store)) as logits:
            roots = [_Branch(owners_of[distinct[row]], row, len(distinct[row])) for row in pack.members]
            branches += _grow(roots, logits, advance)
    with custom_attention(model.network):
        while branches:
            branches = _seat(branches, store)
            step = _Step([branch.length for branch in branches], device, store)
            inputs = torch.tensor([[branch.token] for branch in branches], device=device)
            logits = run_with_layout(model.network, inputs, step.positions[:, None], step)[:, 0]
            branches = _grow([branch._replace(length=branch.length + 1) for branch in branches], logits, advance)


def _grow(branches: list[_Branch], logits: Tensor, advance: Advance) -> list[_Branch]:
    """A branch for each next token that some of its owners choose."""
    places = [place for place, branch in enumerate(branches) for _ in branch.owners]
    owners, grown = [owner for branch in branches for owner in branch.owners], dict[tuple[int, int], _Branch]()
    tokens = advance(logits if len(places) == len(logits) else logits[places], owners)
    for place, owner, token in zip(places, owners, tokens, strict=True):
        if token is not None:
            grown.setdefault((place, token), branches[place]._replace(owners=[], token=token)).owners.append(owner)
    return list(grown.values())


def _seat(branches: list[_Branch], store: _Store) -> list[_Branch]:
    """Give each a row of its own among the first, and move as few as can be."""
    seated = {branch.row: branch for branch in branches if branch.row < len(branches)}
    moving = [branch for branch in branches if seated.get(branch.row) is not branch]
    moved = dict(zip((row for row in range(len(branches)) if row not in seated), moving, strict=True))
    if moved:
        store.move({row: branch.row for row, branch in moved.items()}, max(branch.length for branch in moving))
    return [branch._replace(row=row) for row, branch in sorted((seated | moved).items())]


def decode_plain(model: LanguageModel, prompts: Sequence[tuple[int, ...]], max_tokens: int, advance: Advance) -> None:
    """For architectures whose caches only transformers understands. It runs the network; `advance` still chooses."""
    width = max(map(len, prompts))
    inputs = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    live = list(range(len(prompts)))

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        chosen = {row: token for row, token in zip(live, advance(logits[live], live), strict=True) if token is not None}
        live[:] = chosen
        forced = torch.zeros_like(logits)
        forced[live, list(chosen.values())] = 1
        return forced

    def all_ended(tokens: Tensor, *_: object) -> Tensor:
        return torch.full((len(tokens),), not live, device=tokens.device)

    # transformers fills unset fields from the checkpoint's config, so passing a blank one is not enough.
    theirs, model.network.generation_config = model.network.generation_config, GenerationConfig()
    try:
        with steady_attention():
            model.network.generate(
                input_ids=inputs,
                attention_mask=mask,
                generation_config=GenerationConfig(max_new_tokens=max_tokens, do_sample=False, pad_token_id=0),
                logits_processor=[force_choice],
                stopping_criteria=[all_ended],
            )
    finally:
        model.network.generation_config = theirs
