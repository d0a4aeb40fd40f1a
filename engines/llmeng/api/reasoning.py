"""Tells a reply's reasoning, which comes first and between tags, from its content."""

from typing import Literal

from engines.llmeng.api.text import StopStrings

OPEN, CLOSE = "<think>", "</think>"

Stage = Literal["undecided", "reasoning", "content"]


def stage_after(prompt: str) -> Stage:
    """A template opens the reasoning itself, or closes it to turn it off, or leaves it to the model."""
    end = prompt[-100:].rstrip()
    return "reasoning" if end.endswith(OPEN) else "content" if end.endswith(CLOSE) else "undecided"


class ReasoningReader:
    """White space after either tag is dropped."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._held = ""
        self._after_tag = stage == "reasoning"

    def add(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the content that are safe to send."""
        self._held, reasoning = self._held + piece, ""
        if self.stage == "undecided":
            start = self._held.lstrip()
            if start.startswith(OPEN):
                self.stage, self._held, self._after_tag = "reasoning", start.removeprefix(OPEN), True
            elif last or not OPEN.startswith(start):
                self.stage = "content"
        if self.stage == "reasoning":
            safe, closed = StopStrings([CLOSE]).add(self._held, armed=True, last=last)
            reasoning, self._held = self._trimmed(safe), self._held[len(safe) + closed * len(CLOSE) :]
            if closed:
                self.stage, self._after_tag = "content", True
        if self.stage != "content":
            return reasoning, ""
        content, self._held = self._trimmed(self._held), ""
        return reasoning, content

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._after_tag else text
        self._after_tag &= not text
        return text
