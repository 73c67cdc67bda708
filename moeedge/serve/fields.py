"""The fields of OpenAI's chat and completions requests, with those that other servers have added."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from moeedge.language_model import Model
from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.history import plain_message, plain_tool
from moeedge.serve.requests import MAX_MESSAGES, Strict
from moeedge.serve.sampling import sampling_keywords

IGNORED = frozenset({
    # Labels.
    "user", "metadata", "safety_identifier",
    # Hints on speed, caching and progress.
    "service_tier", "prompt_cache_key", "prompt_cache_retention", "prediction", "cache_prompt", "id_slot",
    "n_cache_reuse", "return_progress", "sse_ping_interval",
    # Settings of llama.cpp's features that are always off here.
    "n_keep", "dynatemp_exponent", "dry_base", "dry_allowed_length", "dry_penalty_last_n",
    "dry_sequence_breakers", "xtc_threshold", "mirostat_tau", "mirostat_eta",
})  # fmt: skip
NEUTRAL_VALUES: dict[str, Any] = {
    # OpenAI's.
    "echo": False, "suffix": "", "store": False, "modalities": ["text"], "verbosity": "medium",
    # llama.cpp's.
    "typical_p": 1, "dynatemp_range": 0, "dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0,
    "top_n_sigma": -1, "min_keep": 0, "grammar": "", "n_indent": 0, "n_probs": 0, "t_max_predict_ms": 0,
    "return_tokens": False, "post_sampling_probs": False, "response_fields": [], "lora": [],
    "reasoning_control": False,
    # vLLM's.
    "min_tokens": 0, "stop_token_ids": [], "use_beam_search": False, "length_penalty": 1,
    "skip_special_tokens": True, "include_stop_str_in_output": False,
}  # fmt: skip

_UNLIMITED = -1
_NEVER = -100.0  # The lowest bias.
_PENALTIES_OFF = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

Limit = Annotated[int, Meta(ge=_UNLIMITED)]
Count = Annotated[int, Meta(ge=1)]
Messages = Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]


class NamedSchema(Struct):
    schema: dict[str, Any] = {}


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's place for it.


class StreamOptions(Struct):
    include_usage: bool | None = None


class ReasoningField(Strict):
    """OpenRouter's `reasoning`."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Limit | None = None
    exclude: bool | None = None
    summary: str | None = None  # The whole reasoning is given, whatever summary is asked for.


class ThinkingField(Strict):
    """DeepSeek's and Anthropic's `thinking`."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Limit | None = None


class ChoicesRequest(Strict, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Count | None = None
    best_of: int | None = None
    max_tokens: Limit | None = None
    response_format: Format | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | list[tuple[int, float | bool]] | None = None
    seed: int | None = None
    stop: str | list[str] = field(default_factory=list)
    # OpenAI's API lacks these fields, but local servers usually have them.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    # These are llama.cpp's.
    n_cmpl: Count | None = None
    n_predict: Limit | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Limit = _UNLIMITED
    json_schema: dict[str, Any] | None = None
    timings_per_token: bool = False

    @property
    def choices_per_prompt(self) -> int:
        count: int = _agreed({"n": self.n, "n_cmpl": self.n_cmpl}) or 1
        if self.best_of not in (None, 1, count):
            raise unsupported("best_of", "Ask for 'n' choices, and pick one by its logprobs.")
        return count

    def token_limit(self, default: int, context: int) -> int:
        given = [each for each in self._limits() if each is not None]
        return min((context if each == _UNLIMITED else each for each in given), default=default)

    def settings(self, model: Model) -> list[dict[str, Any]]:
        """Returns the keywords of `Settings` for each choice of a prompt."""
        penalty = {"repetition_penalty": self.repetition_penalty, "repeat_penalty": self.repeat_penalty}
        keywords = sampling_keywords(
            model,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=_agreed(penalty),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self._biases(),
            seed=self.seed,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            json_schema=self.schema(),
        )
        penalises = any(keywords.get(name, off) != off for name, off in _PENALTIES_OFF.items())
        if self.repeat_last_n == 0:
            keywords |= _PENALTIES_OFF
        elif penalises and 0 < self.repeat_last_n < model.context_length:
            raise unsupported("repeat_last_n", "Penalties count the whole text here, so set it to -1.")
        if self.seed is None:
            return [keywords] * self.choices_per_prompt
        # A request's seed has 64 bits. So the first choice keeps it, and the others get seeds of their own.
        return [keywords | {"seed": keywords["seed"] + (n << 64)} for n in range(self.choices_per_prompt)]

    def _limits(self) -> list[int | None]:
        return [self.max_tokens, self.n_predict]

    def _biases(self) -> dict[int, float] | None:
        if isinstance(self.logit_bias, list):
            return {token: _NEVER if bias is False else bias for token, bias in self.logit_bias}
        return self.logit_bias

    def schema(self) -> Any:
        given = self.response_format or Format(type="text")
        if given.json_schema and given.type != "json_schema":
            raise unsupported("response_format.json_schema", "Set the format's type to 'json_schema'.")
        if given.schema is not None and given.type == "text":
            raise unsupported("response_format.schema", "Set the format's type to 'json_schema'.")
        schema = _agreed(
            {
                "response_format.json_schema": given.json_schema.schema if given.json_schema else None,
                "response_format.schema": given.schema,
                "json_schema": self.json_schema,
            }
        )
        if schema is None and given.type == "json_schema":
            raise ApiError("response_format needs its 'json_schema'.", param="response_format.json_schema")
        return {"type": "object"} if schema is None and given.type == "json_object" else schema


class CompletionRequest(ChoicesRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        """Each is text, or a list of token ids."""
        if isinstance(self.prompt, str) or all(isinstance(each, int) for each in self.prompt):
            return [self.prompt]
        if any(isinstance(each, int) for each in self.prompt):
            raise unsupported("prompt", "Give text, a list of token ids, or a list of several of either.")
        return self.prompt


class ChatRequest(ChoicesRequest, kw_only=True):
    messages: Messages
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    # These are other servers'.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning: ReasoningField | None = None
    thinking: bool | ThinkingField | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    reasoning_budget: Limit | None = None
    reasoning_format: str = "auto"

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.reasoning and self.reasoning.exclude)

    def conversation(self) -> list[dict[str, Any]]:
        return [plain_message(each) for each in self.messages]

    def options(self) -> dict[str, Any]:
        """Returns the keywords of `ChatOptions`."""
        if self.add_generation_prompt == self.continue_final_message:
            remedy = "It must be false with 'continue_final_message', and true without it."
            raise unsupported("add_generation_prompt", remedy)
        return self._reasoning_options() | {
            "tools": [plain_tool(each) for each in self.tools],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }

    def _limits(self) -> list[int | None]:
        """OpenAI's newer field replaces its older one."""
        newer = self.max_completion_tokens
        return [self.max_tokens if newer is None else newer, self.n_predict]

    def _reasoning_options(self) -> dict[str, Any]:
        reasoning = self.reasoning or ReasoningField()
        switches = {"enable_thinking": self.enable_thinking, "reasoning.enabled": reasoning.enabled}
        efforts = {"reasoning_effort": self.reasoning_effort, "reasoning.effort": reasoning.effort}
        budgets = {"reasoning_budget": self.reasoning_budget, "reasoning.max_tokens": reasoning.max_tokens}
        if isinstance(self.thinking, ThinkingField):
            switches["thinking"] = {"enabled": True, "disabled": False}.get(self.thinking.type)
            budgets["thinking.budget_tokens"] = self.thinking.budget_tokens
        else:
            switches["thinking"] = self.thinking
        return {
            "thinking": _agreed(switches),
            "reasoning_effort": _agreed(efforts),
            "reasoning_budget": _agreed({k: v for k, v in budgets.items() if v != _UNLIMITED}),
        }


def _agreed(spellings: dict[str, Any]) -> Any:
    """Returns the value of a setting that has several names, or None if none of them is given."""
    given = [(name, value) for name, value in spellings.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise ApiError(f"'{given[0][0]}' and '{name}' disagree. Give only one of them.", param=name)
    return given[0][1] if given else None
