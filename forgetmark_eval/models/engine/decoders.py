"""Two ways to feed chosen tokens back into a network: our own key-value store, or transformers' `generate`."""

from collections.abc import Callable, Sequence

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


def decode_packed(model: LanguageModel, prompts: Sequence[tuple[int, ...]], max_tokens: int, advance: Advance) -> None:
    device = model.device
    lengths = [len(prompt) for prompt in prompts]
    store = _Store(len(prompts), max(lengths) + max_tokens)
    first: dict[int, int | None] = {}
    for pack in pack_inputs(model, prompts, [1] * len(prompts)):
        with logits_at(model, pack, [path[-1] for path in pack.paths], _Prefill(pack, device, store)) as logits:
            first.update(zip(pack.members, advance(logits, pack.members), strict=True))
    owners = list(range(len(prompts)))
    tokens = [first[owner] for owner in owners]
    with custom_attention(model.network):
        while True:
            live = [row for row, token in enumerate(tokens) if token is not None]
            if not live:
                return
            gaps = [row for row in range(len(live)) if tokens[row] is None]
            moves = dict(zip(gaps, reversed(live), strict=False))
            kept = [moves.get(row, row) for row in range(len(live))]
            owners, lengths = [owners[row] for row in kept], [lengths[row] for row in kept]
            if moves:
                store.move(moves, max(lengths))
            step = _Step(lengths, device, store)
            inputs = torch.tensor([tokens[row] for row in kept], device=device)[:, None]
            tokens = advance(run_with_layout(model.network, inputs, step.positions[:, None], step)[:, 0], owners)
            lengths = [length + 1 for length in lengths]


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
