"""PyYAML describes its parser's state. This names the mistake that people make to get there."""

import re
from pathlib import Path

import yaml

_QUOTE = "If the value is text, put all of it in single quotes"
_INDENT = "Write each key as `key: value`, and indent those of one section alike"

# By what PyYAML says. The first that matches counts.
_CAUSES = {
    r"character '\\t'": "it has a tab. Use spaces",
    r"escape": "in double quotes, a backslash begins an escape. Use single quotes",
    r"quoted scalar": "a quote is never closed. Close it",
    r"flow |unhashable": f"brackets or braces do not make a whole list or section. {_QUOTE}",
    r"alias|anchor|tag|any token|block scalar": f"the value begins with a symbol. {_QUOTE}",
    r"single document": "a second document begins. Give each its own file",
    r"simple key": "a key needs a colon and a space after it",
    r"mapping values": f"a colon is out of place. {_QUOTE}. {_INDENT}",
    r"block |not allowed here|document start": f"the line is out of place. {_INDENT}. {_QUOTE}",
}
# These are noticed only some lines after the mistake.
_NOTICED_LATE = re.compile(r"quoted scalar|flow (sequence|mapping)|simple key")


def explain_yaml_fault(path: Path, error: yaml.MarkedYAMLError) -> str:
    said, cause = f"{error.context} {error.problem}", error.problem
    if type(error) is not yaml.MarkedYAMLError:  # which we raise ourselves, in our own words
        cause = next((words for sign, words in _CAUSES.items() if re.search(sign, said)), cause)
    mark = (error.context_mark if _NOTICED_LATE.search(said) else None) or error.problem_mark
    if mark is None:
        return f"{path}: not valid YAML: {cause}."
    lines = (mark.buffer or "").rstrip("\0").splitlines()
    text = "".join(lines[mark.line : mark.line + 1]).strip()[:80]
    shown = f" The line is: {text}" if text else ""
    return f"{path}, line {mark.line + 1}: not valid YAML: {cause}.{shown}"
