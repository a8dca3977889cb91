"""How a provider puts its records to a model."""

import re
from typing import Any, Self

from pydantic import Field, model_validator

from forgetmark_eval.files.configs import FilePath
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.models.prompts import PromptTemplate, own_template
from forgetmark_eval.schema import Record

LABEL_TEMPLATE = PromptTemplate(before="", after=" //", chat=False)
_QUESTION, _ANSWER = r"\{(?:prompt|question|text)\}", r"\{(?:response|answer|label)\}"


class Prompting(Record):
    prompt: str | None = Field(
        default=None,
        description=r"The text around a record, such as 'Question: {prompt}\nAnswer: {response}'. "
        "By default the model's chat template.",
    )
    system: str | None = Field(default=None, description="A system message for the chat template.")
    chat_template: FilePath | None = Field(default=None, description="A Jinja file, in place of the model's own.")

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.prompt is not None and len(re.findall(_QUESTION, self.prompt)) != 1:
            raise ValueError("the prompt must hold {prompt} once, where the question or text goes")
        if self.prompt and re.search(f"{_ANSWER}.*{_QUESTION}", self.prompt, re.DOTALL):
            raise ValueError("{response} must come after {prompt}")
        if self.prompt and (self.system or self.chat_template):
            raise ValueError("a prompt replaces the chat template, so write any system text into it")
        return self

    @property
    def jinja(self) -> str | None:
        return read_text(self.chat_template) if self.chat_template else None

    @property
    def turn_end(self) -> str:
        """What parts an answer from the next question, outside a chat template."""
        return "".join(re.split(_ANSWER, self._text)[1:]) or "\n"

    @property
    def _text(self) -> str:
        """A shell passes a typed line break on as two characters."""
        return (self.prompt or "").replace("\\n", "\n")

    def inputs(self) -> list[str | None]:
        """For a cache's key. It is empty by default."""
        return [self.prompt, self.system, self.jinja] if self.prompt or self.system or self.chat_template else []

    def template(self, tokenizer: Any) -> PromptTemplate:
        if not self.prompt:
            return own_template(tokenizer, self.system, self.jinja)
        before, rest = re.split(_QUESTION, self._text)
        after, *ending = re.split(_ANSWER, rest)
        bos = tokenizer.bos_token
        if bos and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id and not before.startswith(bos):
            before = bos + before
        spaced = after.endswith(" ") or not (ending or after[-1:].isspace() or after.endswith(">"))
        return PromptTemplate(before=before, after=after.removesuffix(" "), chat=True, spaced=spaced)
