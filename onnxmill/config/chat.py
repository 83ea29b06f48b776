"""The options of a chat's template, as a job takes them. Each is a request's field too."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from onnxmill.config.declarations import StrictKeys
from onnxmill.config.sampling import or_list, or_object

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

CHAT_SWITCHES = (
    *("thinking", "separate_reasoning", "parallel_tool_calls"),
    *("continue_final_message", "add_generation_prompt"),
)


class ChatSettings(StrictKeys):
    thinking: bool | None = Field(
        None, description="Let the model reason first. By default, as its template has it."
    )
    reasoning_effort: Effort | None = Field(None, description="How long gpt-oss reasons.")
    separate_reasoning: bool = Field(True, description="Give reasoning apart from the answer.")
    chat_template_kwargs: Annotated[str | None, or_object(Any)] = Field(
        None, description="Variables for the model's chat template, as a JSON object."
    )
    continue_final_message: bool = Field(
        False, description="Go on with each chat's last message: a prefilled answer."
    )
    add_generation_prompt: bool = Field(True, description="Open a new turn for the answer.")
    tools: Annotated[str | None, or_list(dict[str, Any])] = Field(
        None, description="Functions that the model may call, as OpenAI's JSON list."
    )
    tool_choice: Annotated[str | None, or_object(Any)] = Field(
        None, description="auto, none, required, or the name of the function to call."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one answer.")
