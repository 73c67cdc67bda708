"""What a caller may ask of a chat, besides the sampling settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from moeedge.errors import MoeEdgeError

# A model whose template does not take an effort gets this many tokens of reasoning. None is no limit.
EFFORT_BUDGETS = {
    "none": 0,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": None,
    "xhigh": None,
    "max": None,
}
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Any] = ()
    tool_choice: str | Mapping[str, Any] = "auto"  # Or "none", "required", or a tool's name.
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the model.
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # In tokens.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # The last message is the assistant's, and the answer goes on from it.
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.thinking, bool | None):
            raise MoeEdgeError(f"thinking must be True, False or None, not {self.thinking!r:.40}.")
        if self.reasoning_effort not in (None, *EFFORT_BUDGETS):
            raise MoeEdgeError(f"reasoning_effort must be one of: {', '.join(EFFORT_BUDGETS)}.")
        budget = self.reasoning_budget
        if budget is not None and not (isinstance(budget, Integral) and budget >= 0):
            raise MoeEdgeError(f"reasoning_budget must be a whole number of 0 or more, not {budget!r:.40}.")
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise MoeEdgeError("chat_template_kwargs must be a dict of the chat template's variables.")
        if reserved := self.chat_template_kwargs.keys() & _RESERVED_VARIABLES:
            raise MoeEdgeError(
                f"chat_template_kwargs may not set '{min(reserved)}', which comes from the request."
            )

    @property
    def wants_thinking(self) -> bool | None:
        """Combines all the ways to switch reasoning on or off. None means that the caller did not say."""
        variables = self.chat_template_kwargs
        said = self.thinking, variables.get("enable_thinking"), variables.get("thinking")
        if False in said or self.reasoning_effort == "none" or self.reasoning_budget == 0:
            return False
        return True if True in said or self.reasoning_effort or self.reasoning_budget else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def chosen_tool(self) -> str | None:
        """The name of the one tool that must be called, if the choice is that."""
        choice: Any = self.tool_choice
        if isinstance(choice, Mapping):
            choice = choice.get("function", choice)
            return str(choice.get("name") if isinstance(choice, Mapping) else choice)
        return None if choice in (None, "auto", "none", "required") else str(choice)
