"""Read training text in Alpaca, chat-messages or prompt/response form."""

from pathlib import Path
from typing import Any

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import read_records, text_field

Dialogue = tuple[str, str]
"""A prompt and its response."""


def read_dialogues(path: Path | str) -> list[Dialogue]:
    """One dialogue for each record of a JSON or JSON Lines file. Of a chat, the first exchange is used."""
    dialogues = []
    for number, record in enumerate(read_records(Path(path)), start=1):
        prompt, response = _exchange(record)
        if prompt is None or response is None:
            raise ForgetMarkError(
                f"{path}: item {number} has no instruction and output, prompt and response, "
                "or user and assistant messages."
            )
        if prompt.strip() and response.strip():
            dialogues.append((prompt.strip(), response.strip()))
    if not dialogues:
        raise ForgetMarkError(f"{path} holds no prompt with a response.")
    return dialogues


def _exchange(record: Any) -> tuple[str | None, str | None]:
    if isinstance(record, dict) and isinstance(record.get("messages"), list):
        turns = iter(record["messages"])
        prompt, response = (
            next((content_of(turn) for turn in turns if text_field(turn, "role") == role), None)
            for role in ("user", "assistant")
        )
        return prompt, response
    prompt = text_field(record, "instruction", "prompt", "question")
    if prompt is not None and (context := text_field(record, "input")):
        prompt = f"{prompt}\n\n{context}"
    return prompt, text_field(record, "output", "response", "completion", "answer")


def content_of(turn: dict[str, Any]) -> str:
    if isinstance(parts := turn.get("content"), list):
        return "".join(text_field(part, "text") or "" for part in parts)
    return text_field(turn, "content", "value") or ""
