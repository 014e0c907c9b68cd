"""The options that say how a prompt becomes text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from zoo.errors import InputError, require_count
from zoo.inputs.messages import REASONING_KEYS
from zoo.inputs.tool_schemas import read_tools

Tool: TypeAlias = Mapping[str, Any] | Callable[..., Any]
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# transformers takes these beside the template's variables, so people put them among those.
_OPTIONS = ("tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class TemplateOptions:
    """How a prompt becomes text. All fields but `default_thinking` are keywords of `generate` or the processor."""

    thinking: bool | None = None
    tools: Sequence[Any] | None = None  # JSON schemas, once it is constructed
    raw: bool = False
    add_generation_prompt: bool = True
    labels: bool = False
    continue_final_message: bool | str = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    default_thinking: bool | None = None  # applies when no other field says whether to think
    max_length: int | None = None

    def __post_init__(self) -> None:
        require_count("max_length", self.max_length)
        for name in ("thinking", "raw", "add_generation_prompt", "labels"):
            if getattr(self, name) not in (True, False, None):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.reasoning_effort not in (None, *get_args(ReasoningEffort)):
            efforts = ", ".join(get_args(ReasoningEffort))
            raise InputError(f"reasoning_effort must be one of {efforts}, not {self.reasoning_effort!r:.60}")
        self._check_template_kwargs()
        self._check_continuation()
        if self.tools is not None:
            object.__setattr__(self, "tools", read_tools(self.tools))

    def _check_template_kwargs(self) -> None:
        template_kwargs = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(template_kwargs, Mapping) or not all(isinstance(name, str) for name in template_kwargs):
            raise InputError('chat_template_kwargs must map names to values, as in {"add_vision_id": True}')
        if misplaced := [name for name in (*_OPTIONS, "messages") if name in template_kwargs]:
            raise InputError(f"{misplaced[0]} goes beside chat_template_kwargs, not in it")
        enable_thinking = template_kwargs.get("enable_thinking")
        if enable_thinking not in (True, False, None):
            raise InputError(
                f"enable_thinking in chat_template_kwargs must be True or False, not {enable_thinking!r:.60}"
            )
        if None not in (enable_thinking, self.thinking) and enable_thinking != self.thinking:
            raise InputError("thinking and the enable_thinking in chat_template_kwargs disagree; give one of them")

    def _check_continuation(self) -> None:
        if self.continue_final_message not in (True, False, None, "content", *REASONING_KEYS):
            raise InputError(
                'continue_final_message must be True, False or "reasoning_content", '
                f"not {self.continue_final_message!r:.60}"
            )
        for name in ("add_generation_prompt", "labels"):
            if self.continue_final_message and getattr(self, name):
                raise InputError(f"continue_final_message leaves the last turn open, so {name} must be False")

    @property
    def continued_key(self) -> str | None:
        """The key of the last message at whose end the prompt stops."""
        if not self.continue_final_message:
            return None
        return "reasoning_content" if self.continue_final_message in REASONING_KEYS else "content"

    @property
    def variables(self) -> dict[str, Any]:
        """What the template is given beside the messages, the tools and the thinking switch."""
        effort = {} if self.reasoning_effort is None else {"reasoning_effort": self.reasoning_effort}
        variables = {**effort, **(self.chat_template_kwargs or {})}
        return {name: value for name, value in variables.items() if name not in ("enable_thinking", "chat_template")}

    def thinks(self, can_think: bool) -> bool | None:
        """Whether to think, or None to leave it to the template. A model that cannot think ignores an effort."""
        for switch in (self.thinking, (self.chat_template_kwargs or {}).get("enable_thinking")):
            if switch is not None:
                return bool(switch)
        if self.reasoning_effort == "none" or (self.reasoning_effort and can_think):
            return self.reasoning_effort != "none"
        return self.default_thinking
