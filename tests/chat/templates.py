"""Small chat templates that behave as each family's does, with the tokens that they need."""

from typing import NamedTuple


class Family(NamedTuple):
    template: str
    tags: tuple[str, ...] = ()  # added tokens that show in a text
    special: tuple[str, ...] = ()


def turns(body="{{ m.content }}"):
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n{% endfor %}"


def opening(rest=""):
    return "{% if add_generation_prompt %}<|im_start|>assistant\n" + rest + "{% endif %}"


def offer(words):
    return "{% if tools %}Tools: {{ tools | tojson }} " + words + "{% endif %}"


def calls(each):
    return "{{ m.content }}{% for c in m.tool_calls or [] %}" + each + "{% endfor %}"


OFF = "enable_thinking is false"
NOT_ASKED = "'/think' not in messages[0].content"
EMPTY_THOUGHT = "{{ '<think>\\n\\n</think>\\n\\n' }}"
THINK_AND_CALL = ("<think>", "</think>", "<tool_call>", "</tool_call>")
NINE = "{{ raise_exception('id') if c.id | length != 9 }}"

FAMILIES = {
    "plain": Family(turns("{{ m.content | trim }}") + opening()),
    "qwen3": Family(
        offer("Use <tool_call></tool_call>.")
        + "{{ note }}"
        + turns("{{ m.reasoning_content }}" + calls("<tool_call>{{ c.function | tojson }}"))
        + opening(f"{{% if {OFF} %}}{EMPTY_THOUGHT}{{% endif %}}"),
        THINK_AND_CALL,
    ),
    "qwen3.5": Family(
        offer("Use <tool_call><function=f><parameter=p>.")
        + turns(calls("<tool_call><function={{ c.function.name }}>"))
        + opening(f"{{% if {OFF} %}}{EMPTY_THOUGHT}{{% else %}}<think>\n{{% endif %}}"),
        THINK_AND_CALL,
    ),
    "always": Family(turns() + opening("<think>\n"), THINK_AND_CALL[:2]),
    "smollm3": Family(
        "{% if xml_tools %}{{ xml_tools | string }} Use <tool_call></tool_call>.{% endif %}"
        + turns()
        + opening(f"{{% if {OFF} and {NOT_ASKED} %}}<think>\n\n</think>\n{{% endif %}}"),
        THINK_AND_CALL,
    ),
    "granite": Family(
        "{% if thinking and messages[0].role != 'system' %}"
        "Use <think></think>, then <response></response>.{% endif %}"
        + offer("Use <|tool_call|>.")
        + turns()
        + opening(),
        special=("<|tool_call|>",),
    ),
    "gemma": Family(
        "{{ '<|think|>' if enable_thinking }}"
        + offer("")
        + turns("{{ '<channel|>' if m.reasoning }}" + calls("<|tool_call>{{ c.function.name }}"))
        + opening(),
        special=("<|think|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "harmony": Family(
        "Reasoning: {{ reasoning_effort or 'medium' }}"
        + offer("")
        + turns(calls("<|channel|>analysis<|channel|>commentary {{ c.function.name }}"))
        + "<|start|>assistant",
        special=("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"),
    ),
    "llama": Family(
        offer("Environment: ipython") + turns(calls("{{ c.function | tojson }}")) + opening(),
        special=("<|python_tag|>",),
    ),
    "mistral": Family(
        offer("") + turns(calls(NINE + "[TOOL_CALLS]{{ c.function | tojson }}")),
        special=("[TOOL_CALLS]",),
    ),
    "ministral": Family(
        offer("") + turns(calls("[TOOL_CALLS]{{ c.function.name }}[ARGS]")),
        special=("[TOOL_CALLS]", "[ARGS]"),
    ),
    "phi": Family(
        turns("{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}")
        + opening(),
        ("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"),
    ),
    "unknown calls": Family(offer("Call in Python.") + turns() + opening()),
}
