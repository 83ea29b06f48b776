"""The ways in which models set their reasoning apart from their answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningForm:
    """A turn is `opening`, the reasoning, `closing`, `separator`, `answer_opening`, the answer."""

    sign: str  # what a chat template of this form has in its source
    opening: str
    closing: str
    separator: str = ""
    answer_opening: str = ""
    answer_closing: str = ""
    # If the turn is a row of messages, what ends the header of each. Such models always reason.
    header_end: str = ""


_FORMS = (
    ReasoningForm(  # gpt-oss
        sign="<|channel|>analysis",
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        separator="<|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
        answer_closing="<|end|>",
        header_end="<|message|>",
    ),
    ReasoningForm(sign="<channel|>", opening="<|channel>thought\n", closing="<channel|>"),  # Gemma
    ReasoningForm(  # Granite 3.3
        sign="<response></response>",
        opening="<think>",
        closing="</think>",
        answer_opening="<response>",
        answer_closing="</response>",
    ),
    ReasoningForm(sign="think>", opening="<think>", closing="</think>", separator="\n\n"),
)


def reasoning_form_of(template_source: str) -> ReasoningForm | None:
    return next((form for form in _FORMS if form.sign in template_source), None)
