"""Single requests to an OpenAI-compatible server, and the probes that find how to make them. Imports no torch."""

import re
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import openai

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.models.prompts import PromptTemplate
from forgetmark_eval.progress import progress_bar
from forgetmark_eval.suspects.connection import connect, explain, is_passing, public_address, reason_of, split_url
from forgetmark_eval.suspects.credentials import token_for
from forgetmark_eval.suspects.dialect import Dialect, echoed_mean, listed_tokens, text_of
from forgetmark_eval.suspects.options import ApiOptions, changing_replies
from forgetmark_eval.suspects.protocol import FirstTokens, Sampling, ask_concurrently
from forgetmark_eval.suspects.reasoning import FIRST_TOKENS, PROBES, Reasoning, find_reasoning

# The most that OpenAI's completions and Azure's older versions list.
_FEW_LOGPROBS = 5
_ECHOED = "The quick brown fox jumps over the lazy dog"
# Where others give an empty reply, OpenAI's reasoning models give an error.
_OUT_OF_TOKENS = "output limit was reached"
# Besides its own errors, the client hands over whatever the server sent, in any shape.
_FAILURES = (openai.OpenAIError, AttributeError, ArithmeticError, LookupError, TypeError, ValueError)


class Server:
    def __init__(self, url: str, options: ApiOptions) -> None:
        self.address, self.options = public_address(url), options
        if not options.api_model:
            raise ForgetMarkError("A URL needs --api-model, the name that the server knows the model by.")
        self._model, self._token = options.api_model, token_for(url, options.api_key_env)
        headers = {name: value.get_secret_value() for name, value in (options.extra_headers or {}).items()}
        # A parameter with no value may itself be a token.
        query = {name if value else "?": value or name for name, value in split_url(url)[1].items()}
        self.extra_names = (*headers, *query)
        """Of the user's headers and query parameters, whose values are secrets."""
        self.steering = [(name, (headers | query)[name]) for name in changing_replies({}, self.extra_names)]
        """Those of them that could change a reply, with their values."""
        query.pop("api-version", None)
        user, password = (unquote(part or "") for part in (urlsplit(url).username, urlsplit(url).password))
        basic = b64encode(f"{user}:{password}".encode()).decode() if user or password else ""
        self._secrets = [self._token, password, basic, *headers.values(), *query.values()]
        self._connect = partial(connect, url, self._token, headers, retries=options.retries, timeout=options.timeout)
        self._client = self._connect()

    def find_dialect(self, template: PromptTemplate, max_tokens: int, *, likelihoods: bool = False) -> Dialect:
        """With harmless requests, which also find a wrong URL, token or model name before any key is sent."""
        dialect, chat = self._accepted(Dialect(template)), self.options.endpoint == "chat"
        if template.chat and (likelihoods or not chat):
            dialect = self._with_one_bos(dialect)
        if not (chat or template.chat):
            return replace(dialect, reasoning=Reasoning(room=self.options.reasoning_tokens))

        def probe(switch: Mapping[str, Any], limit: int) -> str | None:
            return attempt(self._text, PROBES[0], replace(dialect, reasoning=Reasoning(switch)), limit)

        return replace(dialect, reasoning=find_reasoning(probe, max_tokens, room=self.options.reasoning_tokens))

    def has_likelihoods(self, dialect: Dialect) -> bool:
        """Many servers accept `echo` and return nothing, zeros, or the scores of the generated token."""
        return attempt(self.score, _ECHOED[:9], _ECHOED[9:], dialect) is not None

    def with_sampling(self, dialect: Dialect, sampling: Sampling) -> Dialect:
        """Find, with harmless requests, whether the server takes `n` and gives `top_logprobs`."""
        if dialect.reasoning.room:
            return dialect
        # Each is tried on every probe, so that one passing error does not change how the keys are asked.
        many = replace(dialect, choices=sampling.count)
        if any(attempt(self.sample, probe, many, sampling) for probe in PROBES):
            dialect = many
        for count in (sampling.top_logprobs, min(sampling.top_logprobs, _FEW_LOGPROBS)):
            listing = replace(dialect, top_logprobs=count)
            if any(attempt(self.first_tokens, probe, listing) for probe in PROBES):
                return listing
        return dialect

    def sample(self, question: str, dialect: Dialect, sampling: Sampling) -> list[str] | None:
        fields = dialect.decoding_fields(sampling.tokens, sampling.temperature)
        choices = self._choices(question, dialect, fields | ({"n": dialect.choices} if dialect.choices > 1 else {}))
        return [self._text_of(choice, dialect) for choice in choices] if len(choices) == dialect.choices else None

    def first_tokens(self, question: str, dialect: Dialect) -> FirstTokens:
        count, chat = dialect.top_logprobs, self.options.endpoint == "chat"
        asking = {"logprobs": True, "top_logprobs": count} if chat else {"logprobs": count}
        # Some servers list the probabilities that they sample from, which at temperature 1 are the model's own.
        return listed_tokens(self._choices(question, dialect, dialect.decoding_fields(1, 1) | asking)[0].logprobs)

    def reply(self, question: str, dialect: Dialect, max_tokens: int, temperature: float = 0) -> str | None:
        text = self._text(question, dialect, max_tokens + dialect.reasoning.room, temperature)
        # An empty text is what many servers return for a failure.
        return dialect.reasoning.answer(text, max_tokens).strip() or None

    def score(self, prompt: str, answer: str, dialect: Dialect) -> float | None:
        result = self._complete(prompt + answer, dialect, max_tokens=1, temperature=0, echo=True, logprobs=1)
        return echoed_mean(result.choices[0].logprobs.tokens, result.choices[0].logprobs.token_logprobs, answer)

    def ask_all[Question, Answer](
        self, ask: Callable[[Question], Answer], questions: Sequence[Question], label: str
    ) -> list[Answer]:
        def counted(question: Question) -> Answer:
            answer = ask(question)
            bar.update()
            return answer

        try:
            with progress_bar(label, len(questions), unit="request") as bar:
                return ask_concurrently(counted, questions, self.options.concurrency)
        except BaseException:
            self._client.close()  # Or requests that wait for a retry would still send their keys.
            raise

    def _text(self, question: str, dialect: Dialect, limit: int, temperature: float = 0) -> str:
        return self._text_of(self._choices(question, dialect, dialect.decoding_fields(limit, temperature))[0], dialect)

    def _choices(self, question: str, dialect: Dialect, fields: dict[str, Any]) -> Any:
        if self.options.endpoint != "chat":
            return self._complete(dialect.template.prompt(question), dialect, **fields).choices
        return self._client.chat.completions.create(
            model=self._model, messages=[{"role": "user", "content": question}], extra_body=self._body(fields)
        ).choices

    def _text_of(self, choice: Any, dialect: Dialect) -> str:
        if choice.finish_reason == "content_filter":
            return ""
        if self.options.endpoint == "chat":
            return text_of(choice.message.content)
        return re.split("|".join([*map(re.escape, dialect.template.stops), r"\Z"]), choice.text)[0]

    def _complete(self, text: str, dialect: Dialect, **fields: Any) -> Any:
        fields |= dialect.prompt_fields(text)
        prompt = fields.pop("prompt")
        return self._client.completions.create(model=self._model, prompt=prompt, extra_body=self._body(fields))

    def _body(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | (self.options.extra_body or {})

    def _accepted(self, dialect: Dialect) -> Dialect:
        """Ask a harmless question, and mend what the server refuses until it answers."""
        probes, as_azure = list(PROBES), False
        while True:
            try:
                self._text(probes[0], dialect, FIRST_TOKENS)
            except _FAILURES as error:
                status, reason = getattr(error, "status_code", 0), reason_of(error)
                if _OUT_OF_TOKENS in reason:
                    return dialect
                if status in (400, 422) and (mended := dialect.after_refusal(reason)) != dialect:
                    dialect = mended
                elif status == 401 and self._token and not as_azure:
                    self._client, as_azure = self._connect(as_azure=True), True
                elif is_passing(error) and len(probes) > 1:
                    del probes[0]
                else:
                    raise ForgetMarkError(f"{self.address} {explain(error, self._model, self._secrets)}") from None
            else:
                return dialect

    def _with_one_bos(self, dialect: Dialect) -> Dialect:
        """A chat prompt holds its own BOS. The count of tokens in that one alone shows if the server adds another."""
        bos = dialect.template.bos
        for tried in (replace(dialect, takes_special_tokens=True), dialect):
            if result := attempt(partial(self._complete, max_tokens=1), bos or PROBES[0], tried):
                count = getattr(getattr(result, "usage", None), "prompt_tokens", None)
                return replace(tried, adds_bos=bool(bos) and count == 2)
        return dialect


def attempt[Answer](request: Callable[..., Answer], *arguments: Any) -> Answer | None:
    """None for a request that still fails after its retries."""
    try:
        return request(*arguments)
    except _FAILURES:
        return None
