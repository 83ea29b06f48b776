"""`onnxmill api`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxmill.cli.flags import MemoryOption, SessionOption, ThreadsOption
from onnxmill.cli.output import JsonOption, print_result, show_progress


def api(
    config: Annotated[Path, Argument(help="A YAML file with at least `model: NAME`.")],
    host: Annotated[
        str | None, Option(help="By default 127.0.0.1. Off loopback, set ONNXMILL_API_KEY.")
    ] = None,
    port: Annotated[int | None, Option(help="By default 8000; 0 takes a free one.")] = None,
    threads: ThreadsOption = None,
    memory: MemoryOption = None,
    session_options: SessionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve a model over HTTP, with OpenAI's chat and completions routes.

    Options override the file.
    """
    from onnxmill.config.api import ApiConfig

    settings = ApiConfig.load(
        config,
        host=host,
        port=port,
        threads=threads,
        memory=memory,
        session_options=session_options,
    )

    from onnxmill.api.server import open_server

    with ExitStack() as stack:
        with show_progress() as progress:
            server = stack.enter_context(open_server(settings, progress))
        result = {"url": server.url, "model": server.model.name, "version": server.model.version}
        text = "Serving {model}@{version} at {url}. Ctrl-C stops it.".format_map(result)
        print_result(result, text, as_json)
        server.run()
