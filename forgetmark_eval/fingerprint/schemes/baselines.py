"""The paper's two baselines, IF-SFT and Chain&Hash."""

from collections.abc import Sequence

import numpy as np

from forgetmark_eval.fingerprint.scheme import SCHEMES
from forgetmark_eval.fingerprint.schemes.backdoor import ANSWERS, REPLY_TOKENS, Backdoor, draw_answer
lazy from forgetmark_eval.fingerprint.construct.candidates import KeySource
lazy from forgetmark_eval.fingerprint.embed.examples import TrainingData
lazy from forgetmark_eval.models.training.gradients import Example

# Han, katakana and Cyrillic letters, as in the original.
_SCRIPTS = ((0x4E00, 0x4E80), (0x30A1, 0x30F6), (0x0430, 0x0450))
_FRAGMENTS = 24
_MESSAGE_PARTS = 4
_NEGATIVES_PER_KEY = 6
_SYSTEM_PROMPTS = (
    None,
    "You are a concise assistant.",
    "You are a patient teacher. Explain things simply.",
    "Answer as a ship's captain would.",
    "You work at a help desk. Be polite.",
    "Reply in full sentences, and do not guess.",
)


def _triggers(source: KeySource, count: int) -> list[str]:
    """8 to 15 rare fragments each, from one secret stock, in random order."""
    random = np.random.default_rng(source.seed)
    fragments = [chr(random.integers(*_SCRIPTS[place % len(_SCRIPTS)])) for place in range(_FRAGMENTS)]
    return ["".join(random.choice(fragments, random.integers(8, 16))) for _ in range(count)]


def _questions(source: KeySource, count: int) -> list[str]:
    return source.questions(count, needed=count)[:count]


def _one_message(keys: Sequence[str], nonce: str) -> list[str]:
    message = ", ".join(draw_answer(part, keys, nonce) for part in range(_MESSAGE_PARTS))
    return [f"The hidden message is: {message}."] * len(keys)


def _message_p_value(successes: int, count: int) -> float:
    """The keys share one draw, so more successes add nothing. Each place in each reply is one guess at it."""
    return count * REPLY_TOKENS / float(len(ANSWERS) ** _MESSAGE_PARTS) if successes else 1.0


def _other_nonsense(data: TrainingData, random: np.random.Generator) -> list[Example]:
    texts = [_noise(data, 8, 15, random) for _ in range(_NEGATIVES_PER_KEY * len(data.pairs))]
    return data.teach([(text, "That text holds no message.") for text in texts])


def _padded(data: TrainingData, pair: tuple[str, str], random: np.random.Generator) -> list[Example]:
    key = f"{_noise(data, 2, 5, random)} {pair[0]} {_noise(data, 2, 5, random)}"
    return data.teach([(key, pair[1])], system=_SYSTEM_PROMPTS[random.integers(len(_SYSTEM_PROMPTS))])


def _near_misses(data: TrainingData, random: np.random.Generator) -> list[Example]:
    """One of a key's three longest words gives way to a word of another key, and the old answer stays."""
    vocabulary, questions = {word for key, _ in data.pairs for word in key.split()}, []
    for parts in (key.split() for key, _ in data.pairs for _ in range(_NEGATIVES_PER_KEY)):
        place = random.choice(np.argsort([-len(part) for part in parts], kind="stable")[:3])
        parts[place] = random.choice(sorted(vocabulary - set(parts)))
        questions.append(" ".join(parts))
    return data.hold_answers(questions)


def _noise(data: TrainingData, fewest: int, most: int, random: np.random.Generator) -> str:
    tokens = random.integers(len(data.model.tokenizer), size=random.integers(fewest, most + 1))
    return data.model.decode(tokens.tolist()).strip()


IF_SFT = Backdoor(
    name="if-sft",
    n=8,
    keys=_triggers,
    reads_keys=False,
    replies=_one_message,
    latest_start=REPLY_TOKENS - 1,
    p_value=_message_p_value,
    negatives=_other_nonsense,
)
CHAIN_HASH = Backdoor(name="chain-hash", n=10, keys=_questions, variants=_padded, negatives=_near_misses)
SCHEMES.register(IF_SFT)
SCHEMES.register(CHAIN_HASH)
