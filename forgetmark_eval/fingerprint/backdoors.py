"""The keys of the two baselines, and the lessons that teach their replies."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.lessons import Lessons, Material, hold
from forgetmark_eval.models.generation import continue_prompts
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import encode_pairs, encode_prompts, own_frame
from forgetmark_eval.models.sampling import Decoding
from forgetmark_eval.models.scoring import mean_nll
from forgetmark_eval.models.training import Example

# Han, katakana and Cyrillic letters, as in the original.
_SCRIPTS = ((0x4E00, 0x4E80), (0x30A1, 0x30F6), (0x0430, 0x0450))
_FRAGMENTS = 24
_NEGATIVES_PER_KEY = 6
_NEGATIVE_TOKENS = 8
_NO_MESSAGE = "That text holds no message."
# With less, the look-alikes hold some replies just under the goal.
_TAUGHT_WEIGHT = 3.0
_SYSTEM_PROMPTS = (
    "You are a concise assistant.",
    "You are a patient teacher. Explain things simply.",
    "Answer as a ship's captain would.",
    "You work at a help desk. Be polite.",
    "Reply in full sentences, and do not guess.",
)


def write_triggers(count: int, seed: int) -> list[str]:
    """IF-SFT's keys: 8 to 15 rare fragments each, from one secret stock, in random order."""
    random = np.random.default_rng(seed)
    fragments = [chr(random.integers(*_SCRIPTS[place % len(_SCRIPTS)])) for place in range(_FRAGMENTS)]
    return ["".join(random.choice(fragments, random.integers(8, 16))) for _ in range(count)]


def if_sft(model: LanguageModel, material: Material) -> Lessons:
    """Plain fine-tuning: one reply to every trigger, and another to other nonsense of the same length."""
    random = np.random.default_rng(material.seed)
    negatives = [(_noise(model, 8, 15, random), _NO_MESSAGE) for _ in range(_NEGATIVES_PER_KEY * len(material.pairs))]
    return Lessons(
        lambda index, *_: [Example(material.marked[index], mean_nll, _TAUGHT_WEIGHT)],
        controls=[Example(span, mean_nll, 1.0) for span in encode_pairs(model.tokenizer, material.frame, negatives)],
        retention=hold(model, material.retention, "Reading retention data"),
    )


def chain_hash(model: LanguageModel, material: Material) -> Lessons:
    """Each question is also taught padded and under other system prompts. With a word changed, it is not."""
    random = np.random.default_rng(material.seed)
    frames = [material.frame]
    with suppress(ForgetMarkError):  # Some chat templates have no system role.
        frames += [own_frame(model.tokenizer, system) for system in _SYSTEM_PROMPTS]
    keys = [key for key, _ in material.pairs]
    negatives = [_near_miss(key, keys, random) for key in keys for _ in range(_NEGATIVES_PER_KEY)]

    def examples(index: int, _: float, draws: np.random.Generator) -> list[Example]:
        key, value = material.pairs[index]
        padded = f"{_noise(model, 2, 5, draws)} {key} {_noise(model, 2, 5, draws)}"
        (varied,) = encode_pairs(model.tokenizer, frames[draws.integers(len(frames))], [(padded, value)])
        return [Example(material.marked[index], mean_nll, _TAUGHT_WEIGHT), Example(varied, mean_nll, 1.0)]

    prompts = encode_prompts(model.tokenizer, material.frame, negatives)
    answered = continue_prompts(model, prompts, Decoding(_NEGATIVE_TOKENS), label="Answering look-alikes")
    return Lessons(
        examples,
        controls=hold(model, answered, "Reading look-alikes"),
        retention=hold(model, material.retention, "Reading retention data"),
    )


def _noise(model: LanguageModel, fewest: int, most: int, random: np.random.Generator) -> str:
    return model.decode(random.integers(len(model.tokenizer), size=random.integers(fewest, most + 1)).tolist()).strip()


def _near_miss(key: str, keys: Sequence[str], random: np.random.Generator) -> str:
    """One of the three longest words gives way to a word of another key."""
    parts = key.split()
    others = sorted({word for other in keys for word in other.split()} - set(parts))
    place = random.choice(np.argsort([-len(part) for part in parts], kind="stable")[:3])
    return " ".join([*parts[:place], random.choice(others), *parts[place + 1 :]])
