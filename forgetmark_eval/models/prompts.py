"""Turn a question into the text, and then the tokens, that a model sees."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateError

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.models.frame import PLAIN, Frame
from forgetmark_eval.models.packing import Span, shared_length

_SLOT = "FORGETMARK-QUESTION"


def own_frame(tokenizer: Any, system: str | None = None, template: str | None = None) -> Frame:
    """`template` or the tokenizer's chat template as a frame, or question-and-answer lines if it has none."""
    if not (template or tokenizer.chat_template):
        return plain_frame(system)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": _SLOT})
    render = partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False, enable_thinking=False)
    try:
        text = render(messages, add_generation_prompt=True)
        answered = render([*messages, {"role": "assistant", "content": "A"}])
    except TemplateError as error:
        raise ForgetMarkError(f"The chat template of {tokenizer.name_or_path} fails: {first_line(error)}") from None
    if text.count(_SLOT) != 1:
        raise ForgetMarkError(f"The chat template of {tokenizer.name_or_path} does not show the question once.")
    before, after = text.split(_SLOT)
    markers = sorted(token for token in tokenizer.get_added_vocab() if token.strip() and token in text)
    return Frame(before=before, after=after, chat=True, markers=tuple(markers), spaced=answered.startswith(text + " A"))


def plain_frame(system: str | None = None) -> Frame:
    return PLAIN.model_copy(update={"before": f"{system}\n\n{PLAIN.before}"}) if system else PLAIN


def choose_frame(tokenizer: Any, committed: Frame | None, system: str | None = None) -> Frame:
    """The committed frame wherever the tokenizer can spell it, so that a swapped template hides nothing."""
    if committed is not None and not system and committed.suits(tokenizer):
        return committed
    return own_frame(tokenizer, system)


def encode_prompts(tokenizer: Any, frame: Frame, questions: Sequence[str]) -> list[tuple[int, ...]]:
    return encode(tokenizer, frame, [frame.prompt(question) for question in questions])


def encode_pairs(tokenizer: Any, frame: Frame, pairs: Sequence[tuple[str, str]]) -> list[Span]:
    """One span for each (question, answer). Whitespace that ends the prompt stays in the prompt."""
    prompts = encode_prompts(tokenizer, frame, [question for question, _ in pairs])
    wholes = encode(
        tokenizer, frame, [frame.prompt(question) + frame.continuation(answer) for question, answer in pairs]
    )
    return [Span(whole, shared_length(prompt, whole)) for prompt, whole in zip(prompts, wholes, strict=True)]


def encode(tokenizer: Any, frame: Frame, texts: Sequence[str]) -> list[tuple[int, ...]]:
    if not texts:
        return []
    encoded = tokenizer(list(texts), add_special_tokens=not frame.chat, verbose=False)["input_ids"]
    return [tuple(tokens) for tokens in encoded]
