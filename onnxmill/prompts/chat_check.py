"""Whether a model's chat template can do what a job asks. It needs no weights."""

import json
import logging
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from onnxmill.config.job import JobSettings
from onnxmill.engine.chat.dialect import Dialect
from onnxmill.errors import BadInputError, RequestError
from onnxmill.prompts.requests import RequestMaker
from onnxmill.prompts.rows import PromptRow
from onnxmill.source.chat_template import ChatTemplate, named_tokens
from onnxmill.store import open_storage
from onnxmill.store.cache import locate
from onnxmill.store.registry import Registry

_CONFIG = "tokenizer_config.json"

logger = logging.getLogger(__name__)


def check_chat_flags(settings: JobSettings, model: str, store: str | None) -> None:
    """Refuses what every row would fail on, and warns of what is easily overlooked."""
    request = RequestMaker(settings).sample
    variables = json.loads(request.chat_template_kwargs or "{}")
    chose_thinking = request.thinking is not None or request.reasoning_effort or variables
    template = _template_of(model, store) if request.messages else None
    if template is None and not (request.needs_template and (chose_thinking or request.tools)):
        return
    try:
        dialect = Dialect.of(template)
        layout = dialect.prompt(request, datetime.now()).layout
    except RequestError as error:
        if error.code == "chat_template_error":  # It may be of this made-up chat alone.
            return
        flag = f"--{error.param}".replace("_", "-")
        flag = "--no-thinking" if flag == "--thinking" and not request.thinking else flag
        problem = str(error).replace(f"`{error.param}` cannot", f"{flag} cannot")
        raise BadInputError(f"{model}: {problem}") from None
    if unread := sorted(variables.keys() - dialect.template.variables):
        logger.warning("The chat template of %s does not read %s.", model, ascii(unread)[1:-1])
    if layout.reasons and not chose_thinking and request.max_tokens is None:
        logger.warning(
            "%s reasons before it answers, and that counts towards --max-tokens (by default %d). "
            "Raise it if answers come back empty, or pass %s.",
            model,
            request.default_max_tokens,
            "--no-thinking" if dialect.switch else "--reasoning-effort low",
        )


def warning_of_tools(
    rows: Iterable[PromptRow], model: str, store: str | None
) -> Iterator[PromptRow]:
    """Passes the rows on. Those without tools can still be answered, so this refuses nothing."""
    asked = False
    for row in rows:
        if not asked and row.request and row.request.uses_tools:
            asked = True
            try:
                Dialect.of(_template_of(model, store)).require_calls()
            except RequestError as error:
                logger.warning("Every row with tools will fail, from %r on. %s", row.id, error)
        yield row


def _template_of(model: str, store: str | None) -> ChatTemplate | None:
    found = locate(model, store)
    folder = open_storage(found) if isinstance(found, Path) else Registry(store).folder(found)
    try:
        config = dict(json.loads(folder.read(_CONFIG)))
    except (ValueError, TypeError):
        raise BadInputError(f"{folder.uri(_CONFIG)} is damaged. Pull the model again.") from None
    source = config.get("chat_template")
    return ChatTemplate(source, named_tokens(config)) if source else None
