"""The back end for any lm-eval model."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from aiohttp import ClientError
from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, TemplateLM
from lm_eval.models import api_models
from lm_eval.models.anthropic_llms import AnthropicChat
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI
from transformers import GenerationConfig, PreTrainedTokenizerBase

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.harness.borrowing import borrow_model, can_borrow
from forgetmark_eval.models.engine.packing import Span, shared_length
from forgetmark_eval.models.prompts import PromptTemplate, choose_template, encode_pairs, plain_template
from forgetmark_eval.suspects.credentials import token_for
from forgetmark_eval.suspects.local import LocalSuspect
from forgetmark_eval.suspects.protocol import FirstTokens, Samples, Sampling, Suspect, ask_concurrently, in_samples
from forgetmark_eval.suspects.reasoning import PROBES, Reasoning, find_reasoning, past_own_reasoning

Pairs = Sequence[tuple[str, str]]
TokenCounts = Mapping[tuple[str, str], int]

# OpenAI takes four, and lm-eval adds one of its own.
_MAX_STOPS = 3
_TRIAL_REQUESTS = 8
_TOKEN_ID_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


@contextmanager
def harness_suspect(
    lm: Any, committed: PromptTemplate | None, *, system: str | None, token_counts: TokenCounts
) -> Iterator[Suspect]:
    """`lm` as a suspect. `token_counts` gives each answer's length, for a back end that has no tokenizer."""
    with ExitStack() as stack:
        if can_borrow(lm):
            model = stack.enter_context(borrow_model(lm))
            yield LocalSuspect.of(model, committed, system)
            return
        # The hook would write what the keys bring back into --use_cache.
        stack.enter_context(_overriding(lm, cache_hook=CacheHook(None)))
        api_models.eval_logger.addFilter(_without_responses)
        stack.callback(api_models.eval_logger.removeFilter, _without_responses)
        if _lacks_own_token(lm):
            header = {"Authorization": f"Bearer {token_for(lm.base_url or '')}"}
            stack.enter_context(_overriding(lm, header=header))
        if _takes_messages(lm):
            yield ChatSuspect(lm, system)
            return
        if (tokenizer := _transformers_tokenizer(lm)) is not None:
            template = choose_template(tokenizer, committed, system)
            stack.enter_context(_overriding(lm, add_bos_token=not template.chat, softmax_dtype=torch.float32))
        else:
            template = committed if committed and not system else plain_template(system)
        network = getattr(lm, "model", None)
        if isinstance(theirs := getattr(network, "generation_config", None), GenerationConfig):
            blank = GenerationConfig(**{name: getattr(theirs, name) for name in _TOKEN_ID_SETTINGS})
            stack.enter_context(_overriding(network, generation_config=blank))
        if tokenizer is not None and template is not committed:
            with suppress(ForgetMarkError):  # A back end that cannot score may still reply.
                template = past_own_reasoning(TextSuspect(lm, template, token_counts), tokenizer, template)
        yield TextSuspect(lm, template, token_counts)


@dataclass
class ChatSuspect:
    """A back end that takes messages and applies its own template."""

    lm: Any
    system: str | None
    reasoning: Reasoning | None = field(default=None, init=False)
    """What the probes found before the first replies."""

    def score(self, pairs: Pairs) -> list[float]:
        raise _cannot_score(self.lm, "it is a chat API")

    def reply(self, questions: Sequence[str], max_tokens: int) -> list[str | None]:
        self.reasoning = found = self.reasoning or find_reasoning(self._probe, max_tokens)
        replies = self._say(questions, found.switch, max_tokens + found.room)
        return [reply and found.answer(reply, max_tokens) for reply in replies]

    def sample(self, questions: Sequence[str], sampling: Sampling) -> list[Samples | None]:
        self.reasoning = found = self.reasoning or find_reasoning(self._probe, sampling.tokens)
        if found.room:
            return []
        return _draw(
            self.lm, sampling, lambda fields: self._say(questions, {**found.switch, **fields}, sampling.tokens)
        )

    def first_tokens(self, questions: Sequence[str], sampling: Sampling) -> list[FirstTokens]:
        """lm-eval has no request for them."""
        return []

    def _probe(self, switch: Mapping[str, Any], limit: int) -> str | None:
        try:
            # lm-eval would repeat a request that is refused, with pauses.
            with _overriding(self.lm, max_retries=1):
                return self._say(PROBES[:1], switch, limit)[0] or ""
        except ForgetMarkError:
            return None

    def _say(self, questions: Sequence[str], switch: Mapping[str, Any], limit: int) -> list[str | None]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        chats = [[*opening, {"role": "user", "content": question}] for question in questions]
        prompts = [api_models.JsonChatStr(json.dumps(chat, ensure_ascii=False)) for chat in chats]
        return _generate(self.lm, prompts, limit, stops=[], fields=switch)


@dataclass(frozen=True)
class TextSuspect:
    """A back end that continues a prompt which we render."""

    lm: Any
    template: PromptTemplate
    token_counts: TokenCounts = field(repr=False)

    def score(self, pairs: Pairs) -> list[float]:
        if isinstance(self.lm, api_models.TemplateAPI) and self.lm.tokenizer is None:
            raise _cannot_score(self.lm, "it was given no tokenizer")
        texts = [(self.template.prompt(question), self.template.continuation(answer)) for question, answer in pairs]
        if isinstance(self.lm, TemplateLM):
            # Its own split moves the whitespace that ends the prompt into the answer.
            splits = dict(zip(texts, self._splits(pairs, texts), strict=True))
            with _overriding(self.lm, _encode_pair=lambda *text: splits[text]):
                totals = log_likelihoods(self.lm, texts)
            counts = [len(splits[text][1]) for text in texts]
        else:
            counts, totals = self._counts(pairs), _log_likelihoods_after_whitespace(self.lm, texts)
        return [total / count for total, count in zip(totals, counts, strict=True)]

    def reply(self, questions: Sequence[str], max_tokens: int) -> list[str | None]:
        prompts = [self.template.prompt(question) for question in questions]
        return _generate(self.lm, prompts, max_tokens, stops=self.template.stops, fields={})

    def sample(self, questions: Sequence[str], sampling: Sampling) -> list[Samples | None]:
        prompts, stops = [self.template.prompt(question) for question in questions], self.template.stops
        return _draw(
            self.lm, sampling, lambda fields: _generate(self.lm, prompts, sampling.tokens, stops=stops, fields=fields)
        )

    def first_tokens(self, questions: Sequence[str], sampling: Sampling) -> list[FirstTokens]:
        """lm-eval has no request for them."""
        return []

    def _splits(self, pairs: Pairs, texts: Pairs) -> list[tuple[list[int], list[int]]]:
        encode = self.lm.tok_encode
        if self.lm.backend != "causal":
            return [(encode(prompt), encode(answer, add_special_tokens=False)) for prompt, answer in texts]
        if (tokenizer := _transformers_tokenizer(self.lm)) is not None:
            spans = encode_pairs(tokenizer, self.template, pairs)
        else:
            encoded = [(tuple(encode(prompt)), tuple(encode(prompt + answer))) for prompt, answer in texts]
            spans = [Span(whole, shared_length(prompt, whole)) for prompt, whole in encoded]
        return [(list(span.tokens[: span.start]), list(span.targets)) for span in spans]

    def _counts(self, pairs: Pairs) -> list[int]:
        if (tokenizer := _transformers_tokenizer(self.lm)) is not None:
            return [len(span.targets) for span in encode_pairs(tokenizer, self.template, pairs)]
        if not self.token_counts:
            raise _cannot_score(self.lm, "it has no tokenizer, and a pair file holds no token counts")
        return [self.token_counts[pair] for pair in pairs]


def _log_likelihoods_after_whitespace(lm: Any, texts: Pairs) -> list[float]:
    """Score the prompt's last whitespace with the answer and then alone, so it is no matter where `lm` would put it."""
    parts = [(prompt.rstrip(), prompt[len(prompt.rstrip()) :], answer) for prompt, answer in texts]
    totals = log_likelihoods(lm, [(head, space + answer) for head, space, answer in parts])
    spaces = [(head, space) for head, space, _ in parts if space]
    costs = dict(zip(spaces, _ask(lm, "loglikelihood", spaces), strict=True)) if spaces else {}
    return [total - costs[part[:2]][0] if part[1] else total for total, part in zip(totals, parts, strict=True)]


def log_likelihoods(lm: Any, texts: Pairs) -> list[float]:
    try:
        totals = [float(total) for total, _ in _ask(lm, "loglikelihood", texts)]
    except NotImplementedError:
        raise _cannot_score(lm, "it only generates") from None
    except KeyError, TypeError:
        if not isinstance(lm, api_models.TemplateAPI):
            raise
        totals = []
    # lm-eval fails on the reply of a server that ignores `echo`, or sums nothing and reports certainty.
    if not any(totals):
        raise _cannot_score(lm, "it returns no log-probabilities for the prompt")
    return totals


def _draw(lm: Any, sampling: Sampling, say: Callable[[dict[str, Any]], list[str | None]]) -> list[Samples | None]:
    """One reply to every question at a time. lm-eval would send an OpenAI-compatible server one seed for them all."""
    fields = {"do_sample": True, "temperature": sampling.temperature}
    seeded = isinstance(lm, LocalCompletionsAPI) and not isinstance(lm, AnthropicChat)
    draws = [say(fields | ({"seed": number} if seeded else {})) for number in range(sampling.count)]
    return in_samples([reply for of_question in zip(*draws, strict=True) for reply in of_question], sampling.count)


def _generate(
    lm: Any, prompts: Sequence[Any], max_tokens: int, *, stops: list[str], fields: Mapping[str, Any]
) -> list[str | None]:
    settings = {"max_gen_toks": max_tokens, "do_sample": False, "temperature": 0.0, **fields}
    requests = [(prompt, {**settings, "until": stops[:_MAX_STOPS]}) for prompt in prompts]
    replies = (
        _ask_each(lm, requests) if isinstance(lm, api_models.TemplateAPI) else _ask(lm, "generate_until", requests)
    )
    missing = (None, api_models.LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER)
    end = re.compile("|".join([*map(re.escape, stops), r"\Z"]))
    return [None if reply in missing else end.split(reply, maxsplit=1)[0].strip() for reply in replies]


def _ask_each(lm: Any, requests: Sequence[tuple[Any, Any]]) -> list[Any]:
    """lm-eval drops every reply when one request fails, as a filtered one does each time."""
    errors: list[ForgetMarkError] = []

    def ask(request: tuple[Any, Any]) -> Any:
        try:
            return _ask(lm, "generate_until", [request], disable_tqdm=True)[0]
        except ForgetMarkError as error:
            errors.append(error)
            return None

    threads = max(1, lm._concurrent)
    replies = ask_concurrently(ask, requests[:_TRIAL_REQUESTS], threads)
    if errors and len(errors) == len(replies):
        raise errors[0]
    return replies + ask_concurrently(ask, requests[_TRIAL_REQUESTS:], threads)


def _without_responses(record: logging.LogRecord) -> bool:
    """lm-eval logs the body of an error, and servers quote the request there."""
    if str(record.msg).startswith(("API request failed", "Exception:")):
        record.msg, record.args = "A request failed. The response is not shown, as it may quote a key.", ()
    return True


def _ask(lm: Any, request_type: Any, arguments: Sequence[tuple[Any, Any]], **options: bool) -> list[Any]:
    requests = [
        Instance(request_type, {}, request, 0, ("forgetmark", index, 1)) for index, request in enumerate(arguments)
    ]
    try:
        return list(getattr(lm, request_type)(requests, **options))
    except (OSError, ClientError) as error:
        raise ForgetMarkError(f"{type(lm).__name__} got no answer: {first_line(error)}. Check the server.") from None


def _cannot_score(lm: Any, cause: str) -> ForgetMarkError:
    return ForgetMarkError(f"{type(lm).__name__} cannot score answers: {cause}. Use --tasks forgetmark_fsr_blackbox.")


def _lacks_own_token(lm: Any) -> bool:
    """lm-eval then sends OpenAI's to whatever `base_url` names, or fails for want of it."""
    if not isinstance(lm, LocalCompletionsAPI):
        return False
    try:
        return lm.header in [{"Authorization": f"Bearer {token}"} for token in ("", os.environ.get("OPENAI_API_KEY"))]
    except ValueError:
        return True


def _takes_messages(lm: Any) -> bool:
    if isinstance(lm, LocalCompletionsAPI):
        return isinstance(lm, LocalChatCompletion | AnthropicChat)
    if _transformers_tokenizer(lm) is not None:
        return False
    try:
        return isinstance(lm.apply_chat_template([{"role": "user", "content": "Hello"}]), api_models.JsonChatStr)
    except NotImplementedError:
        return False


def _transformers_tokenizer(lm: Any) -> Any:
    tokenizer = getattr(lm, "tokenizer", None)
    return tokenizer if isinstance(tokenizer, PreTrainedTokenizerBase) else None


@contextmanager
def _overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Shadow attributes for a while: other tasks of the run share `owner`."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
