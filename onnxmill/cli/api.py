"""`onnxmill api`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from onnxmill.cli.flags import with_flags
from onnxmill.cli.output import JsonOption, print_result, show_progress
from onnxmill.config.api import ApiConfig
from onnxmill.config.declarations import overrides_of
from onnxmill.config.runtime import STORE_HELP, RuntimeSettings
from onnxmill.errors import BadInputError


@with_flags(overrides_of(ApiConfig, ["host", "port", *RuntimeSettings.model_fields]))
def api(
    config: Annotated[
        Path | None, Argument(help="A YAML file of settings. With --model, none is needed.")
    ] = None,
    # A list, or a second one would silently replace the first.
    model: Annotated[
        list[str] | None,
        Option(help="name, name:tag, name@version or a pulled folder.", metavar="REF"),
    ] = None,
    # Not `StoreOption`: its variable would override the file.
    store: Annotated[
        str | None, Option(help=STORE_HELP, show_default="the file's, or ONNXMILL_STORE")
    ] = None,
    as_json: JsonOption = False,
    **flags: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's chat and completions routes.

    Options override the file.
    """
    if not model and not (config and config.exists() and not config.is_dir()):
        absent = f"There is no file {config}. " if config else ""
        raise BadInputError(f"{absent}Name a model with --model REF, or give a YAML file.")
    if model and len(model) > 1:
        raise BadInputError("A server holds one model. Start one for each, on its own --port.")
    settings = ApiConfig.load(config, model=model[0] if model else None, store=store, **flags)

    from onnxmill.api.server import open_server

    with ExitStack() as stack:
        with show_progress() as progress:
            server = stack.enter_context(open_server(settings, progress))
        result = {"url": server.url, "model": server.model.name, "version": server.model.version}
        text = "Serving {model}@{version} at {url}. Ctrl-C stops it.".format_map(result)
        print_result(result, text, as_json)
        server.run()
