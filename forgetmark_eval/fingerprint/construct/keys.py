"""Have an assistant model write a pool of keys from a secret seed."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.key_lists import without_list_marker
from forgetmark_eval.files.writing import require_new, write_text
from forgetmark_eval.fingerprint.construct.screening import screen_keys
from forgetmark_eval.fingerprint.options import KeyOptions
from forgetmark_eval.fingerprint.public_texts import QUESTIONS, TOPICS
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.loading import ModelSource, load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import BARE, PLAIN, encode
from forgetmark_eval.suspects.options import ApiOptions, is_url
from forgetmark_eval.suspects.protocol import clean_reply
lazy from forgetmark_eval.suspects.server import Server, attempt

_ATTEMPTS = 6
_LINES_PER_EXAMPLE_SET = 64
_LABEL = "Writing keys"
_REQUEST = 'Write one new factual question about {}, in the style of "{}" Reply with the question alone.'
_LINE_END = re.compile(r"(?<=[?\uff1f])|\n")


def write_keys(
    assistant: ModelSource,
    output: Path | str | None = None,
    *,
    options: KeyOptions | None = None,
    load: LoadOptions | None = None,
    api: ApiOptions | None = None,
) -> list[str]:
    """Write a screened pool of questions.

    Args:
        assistant: A model, or the URL of a server that `api` describes.
        output: A new file, which gets one a line.
        options, load: Their number, lengths and seed; the device and precision.
    """
    options = options or KeyOptions()
    if output is not None:
        require_new(Path(output))
    name, tokenizer, write = _writer(assistant, options.max_tokens, load, api or ApiOptions())
    seed = secrets.randbits(128) if options.seed is None else options.seed
    public = [question for _, question in QUESTIONS]
    keys: list[str] = []
    for number in range(_ATTEMPTS):
        count = (options.count - len(keys)) * 3 // 2 + 16
        lines = write(count, derive_seed(seed, number))
        screened = screen_keys(
            [*public, *keys, *(line for line in lines if line.endswith(("?", "\uff1f")))], tokenizer, options
        )
        keys = [key for key in screened if key not in public][: options.count]
        if len(keys) == options.count:
            break
    else:
        raise ForgetMarkError(
            f"{name} wrote only {len(keys)} usable keys of the {options.count} needed. "
            "Use a stronger assistant, or your own list of keys."
        )
    if output is not None:
        text = "".join(json.dumps({"question": key}, ensure_ascii=False) + "\n" for key in keys)
        write_text(Path(output), text, private=True, overwrite=False)
    return keys


def _writer(
    assistant: ModelSource, max_tokens: int, load: LoadOptions | None, api: ApiOptions
) -> tuple[str, Any, Callable[[int, int], list[str]]]:
    """The assistant's name, its tokenizer if we have it, and a function from a count and a seed to lines."""
    if not is_url(assistant):
        model = load_model(assistant, load)
        return model.name, model.tokenizer, lambda n, seed: write_lines(model, QUESTIONS, n, max_tokens, seed, _LABEL)
    server = Server(str(assistant), api)
    limit = 2 * max_tokens
    dialect = server.find_dialect(PLAIN, limit)

    def write(count: int, seed: int) -> list[str]:
        random = np.random.default_rng(seed)
        requests = [
            _REQUEST.format(random.choice(TOPICS), QUESTIONS[random.integers(len(QUESTIONS))][1]) for _ in range(count)
        ]
        replies = server.ask_all(lambda text: attempt(server.reply, text, dialect, limit, 1), requests, _LABEL)
        lines = [line for reply in replies for line in clean_reply(reply or "").splitlines()]
        return [without_list_marker(line).strip(' "*') for line in lines]

    return server.address, None, write


def write_lines(
    model: LanguageModel, examples: Sequence[tuple[str, str]], count: int, max_tokens: int, seed: int, label: str
) -> list[str]:
    """Up to `count` new lines in the manner of `examples`. Continuing a list works with or without a chat template."""
    random = np.random.default_rng(seed)
    prompts = []
    for index in range(count):
        if index % _LINES_PER_EXAMPLE_SET == 0:
            shown = [examples[choice] for choice in random.choice(len(examples), 3, replace=False).tolist()]
            header = "".join(f"Topic: {topic}\nPrompt: {line}\n\n" for topic, line in shown)
        prompts.append(f"{header}Topic: {random.choice(TOPICS)}\nPrompt:")
    decoding = Decoding(max_tokens, temperature=0.9, top_p=0.9, seed=derive_seed(seed, "tokens"), stop=_LINE_END)
    replies = generate(model, encode(model.tokenizer, BARE, prompts), decoding, label=label)
    return [reply.text.strip() for reply in replies if reply.complete and reply.text.strip()]
