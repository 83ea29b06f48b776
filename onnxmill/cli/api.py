"""`onnxmill api`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from onnxmill.cli.flags import with_flags
from onnxmill.cli.output import JsonOption, print_result, show_progress
from onnxmill.config.api import ApiConfig
from onnxmill.config.declarations import overrides_of
from onnxmill.config.runtime import RuntimeSettings


@with_flags(overrides_of(ApiConfig, ["host", "port", *RuntimeSettings.model_fields]))
def api(
    config: Annotated[Path, Argument(help="A YAML file with at least `model: NAME`.")],
    as_json: JsonOption = False,
    **flags: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's chat and completions routes.

    Options override the file.
    """
    settings = ApiConfig.load(config, **flags)

    from onnxmill.api.server import open_server

    with ExitStack() as stack:
        with show_progress() as progress:
            server = stack.enter_context(open_server(settings, progress))
        result = {"url": server.url, "model": server.model.name, "version": server.model.version}
        text = "Serving {model}@{version} at {url}. Ctrl-C stops it.".format_map(result)
        print_result(result, text, as_json)
        server.run()
