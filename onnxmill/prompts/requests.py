"""From a raw row's fields to the request that they make, with flags filling in the rest."""

import codecs
import json
from contextlib import suppress
from typing import Any, get_origin

from onnxmill.config.chat import ChatSettings
from onnxmill.config.job import ROW_DEFAULTS, JobSettings
from onnxmill.config.sampling import SamplingFields
from onnxmill.engine.request import CHAT_URL, COMPLETIONS_URL, Request, RequestError, parse_request
from onnxmill.engine.request_scalars import as_meant
from onnxmill.engine.tool_fields import function_choice
from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.columns import PROMPT_COLUMNS, WantedColumns, column_key, quoted
from onnxmill.prompts.readers.raw_row import Note, RawRow
from onnxmill.prompts.row_input import Reading, chosen_input, is_empty, own_input
from onnxmill.prompts.template import Template, as_text

# In a simple JSON row, these keys belong to the request, and all others are the user's own.
# `labels` and `thinking` are not among them, since data sets have columns of those names.
REQUEST_KEYS = frozenset(SamplingFields.model_fields) | {
    *(ChatSettings.model_fields.keys() - {"thinking"}),
    *("max_completion_tokens", "stop", "logprobs", "top_logprobs", "response_format"),
    *("best_of", "suffix", "functions", "function_call", "system", "guided_choice"),
}
# A table may well have a column `n` or `stop` that means something else, so it sets only these.
TABLE_SETTINGS = frozenset({"max_tokens", "temperature", "top_p", "seed", "system"})


class RequestMaker:
    """Refuses bad settings at once, so that they do not fail every row."""

    def __init__(self, settings: JobSettings) -> None:
        if settings.template is not None and settings.prompt_column is not None:
            raise BadInputError("Give --template or --prompt-column, not both.")
        if settings.raw and settings.system is not None:
            raise BadInputError("--raw prompts have no system message. Put it in a --template.")
        if settings.encoding is not None:
            _check_encoding(settings.encoding)
        self._settings = settings
        self._template = None if settings.template is None else Template(settings.template)
        self._column = settings.prompt_column
        # The columns that make a prompt.
        self.wanted = self._template.wanted if self._template else PROMPT_COLUMNS
        if self._column is not None:
            self.wanted = WantedColumns(((column_key(self._column),),))
        self._defaults = _defaults(settings)
        self._chat_defaults = _chat_defaults(settings)
        if settings.raw and self._chat_defaults:
            flag = next(iter(self._chat_defaults)).replace("_", "-")
            raise BadInputError(f"--raw prompts skip the chat template, so they take no --{flag}.")
        # What the flags alone make of a row.
        self.sample = self._parse(_sample_row(settings), simple=True, system=settings.system)

    @property
    def chooses_columns(self) -> bool:
        """Whether flags say what the prompt is. Every other column is then only data."""
        return self._template is not None or self._column is not None

    def make(self, row: RawRow, note: Note = lambda text: None) -> Request:
        fields, system = row.fields, self._settings.system
        if self.is_openai_line(row):
            _check_envelope(fields)
            return self._parse(fields["body"], simple=False, system=system, url=fields.get("url"))

        cells = {column_key(name): value for name, value in fields.items()}
        if self.chooses_columns:
            body = self._chosen_body(cells, note)
        else:
            body = _row_settings(row, cells)
            body |= own_input(row, cells, self._reading(body, note))
        if len(cells) < len(fields):
            _refuse_twins(fields, body.keys() | self.wanted.keys)
        if isinstance(prompt := body.get("prompt"), str) and not prompt.strip():
            raise RequestError("The prompt is empty.", "empty_prompt", "prompt")
        if "prompt" in body and self._continues(body):
            message = "The row has a `prompt`, and so no answer to continue. Give it `messages`."
            raise RequestError(message, param="continue_final_message")
        return self._parse(body, simple=True, system=body.pop("system", system))

    def is_openai_line(self, row: RawRow) -> bool:
        fields = row.fields
        return (
            not (row.tabular or self.chooses_columns)
            and ("body" in fields or "method" in fields)
            and not ("prompt" in fields or "messages" in fields)
        )

    def _chosen_body(self, cells: dict[str, Any], note: Note) -> dict[str, Any]:
        if absent := self.wanted.absent_from(cells):
            message = f"The row has no {quoted(absent)}. It has {quoted(cells)}."
            raise RequestError(message, "missing_column")
        if self._template:
            return {"prompt": self._template.render(cells)}
        column = self._column or ""
        return chosen_input(column, cells[column_key(column)], self._reading({}, note))

    def _continues(self, body: dict[str, Any]) -> bool:
        name = "continue_final_message"
        return as_meant(name, body.get(name, self._settings.continue_final_message)) is True

    def _reading(self, body: dict[str, Any], note: Note) -> Reading:
        return Reading(self._settings.raw, self._continues(body), note)

    def _parse(
        self, body: dict[str, Any], *, simple: bool, system: str | None, url: str | None = None
    ) -> Request:
        settings, defaults = self._settings, dict(self._defaults)
        chat = body.get("messages") is not None or (simple and not settings.raw)
        if settings.logprobs is not None and body.get("logprobs") is None:
            count = "top_logprobs" if chat else "logprobs"
            defaults |= {"logprobs": True} | {count: settings.logprobs}
        if chat:
            defaults.pop("echo", None)
            defaults |= self._chat_defaults
        raw = simple and settings.raw
        return parse_request(body, defaults, url=url, simple=simple, raw=raw, system=system)


def row_setting(key: str, value: Any, tabular: bool) -> Any:
    return _whole(_from_cell(key, value) if tabular else value)


def _check_envelope(line: dict[str, Any]) -> None:
    if line.get("method", "POST") != "POST":
        raise RequestError("`method` must be POST.", param="method")
    if line.get("url") not in (None, CHAT_URL, COMPLETIONS_URL):
        raise RequestError(
            f"The route {quoted([as_text(line['url'])])} is not served. Write the request for "
            f"{CHAT_URL}, with `messages`, or for {COMPLETIONS_URL}, with `prompt`.",
            "invalid_url",
            "url",
        )
    if not isinstance(line.get("body"), dict):
        raise RequestError("`body` must be an object that holds the request.", param="body")


def _row_settings(row: RawRow, cells: dict[str, Any]) -> dict[str, Any]:
    keys = TABLE_SETTINGS if row.tabular else REQUEST_KEYS
    return {
        key: row_setting(key, value, row.tabular)
        for key, value in cells.items()
        if key in keys and (value is not None if key == "stop" else not is_empty(value))
    }


def _from_cell(key: str, cell: Any) -> Any:
    """A table's text as the type that its column needs. What cannot be is left to be refused."""
    if isinstance(cell, str):
        with suppress(ValueError):
            if key in ("temperature", "top_p"):
                return float(cell.replace(",", "."))
            if key in ("max_tokens", "seed"):
                return int(cell.strip().removesuffix(".0"))  # but 1.000 may mean a thousand
    return cell


def _whole(value: Any) -> Any:
    """pandas writes 5 as 5.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _refuse_twins(fields: dict[str, Any], used: set[str]) -> None:
    keys = [column_key(name) for name in fields]
    if twins := sorted(key for key in used if keys.count(key) > 1):
        message = f"Two columns are named {quoted(twins)}. Rename the one that is not meant."
        raise RequestError(message, "ambiguous_column")


def _defaults(settings: JobSettings) -> dict[str, Any]:
    defaults = settings.model_dump(include={*ROW_DEFAULTS, "stop", "labels"}, exclude_defaults=True)
    for name, field in SamplingFields.model_fields.items():
        if name in defaults and get_origin(field.annotation) is dict:
            defaults[name] = _json_flag(f"--{name.replace('_', '-')}", defaults[name])
    if settings.response_format in ("text", "json_object"):
        defaults["response_format"] = {"type": settings.response_format}
    elif settings.response_format is not None:
        given = _json_flag("--response-format", settings.response_format)
        as_schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": given}}
        is_openai = given.get("type") in ("text", "json_object", "json_schema")
        defaults["response_format"] = given if is_openai else as_schema
    return defaults


def _chat_defaults(settings: JobSettings) -> dict[str, Any]:
    defaults = settings.model_dump(include=set(ChatSettings.model_fields), exclude_defaults=True)
    for name, kind in (("chat_template_kwargs", dict), ("tools", list)):
        if name in defaults:
            defaults[name] = _json_flag(f"--{name.replace('_', '-')}", defaults[name], kind)
    if (choice := settings.tool_choice) and choice not in ("auto", "none", "required"):
        is_json = choice.lstrip().startswith("{")
        named = _json_flag("--tool-choice", choice) if is_json else function_choice(choice)
        defaults["tool_choice"] = named
    return defaults


def _sample_row(settings: JobSettings) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": "?"}
    if settings.continue_final_message:
        row = {"messages": [{"role": role, "content": "?"} for role in ("user", "assistant")]}
    # The rows may bring the tools for a --tool-choice.
    return row if settings.tools else row | {"tool_choice": "auto"}


def _json_flag(flag: str, text: str, kind: type = dict) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), kind):
            return value
    shape = "object" if kind is dict else "list"
    raise BadInputError(f'{flag} must be a JSON {shape}. For a file, use "$(cat FILE)".')


def _check_encoding(name: str) -> None:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise BadInputError(f"{name!r} is not an encoding. Try utf-8 or cp1251.") from None
