"""The `onnxmill` command. Commands import what is heavy inside their functions."""

import json
import shlex
import sys
from typing import Annotated, NoReturn

import typer

from onnxmill import __version__
from onnxmill.cli import models
from onnxmill.cli.api import api
from onnxmill.cli.bench import bench
from onnxmill.cli.check import check
from onnxmill.cli.evaluate import evaluate
from onnxmill.cli.export import export
from onnxmill.cli.generate import generate
from onnxmill.cli.output import print_note, show_logs
from onnxmill.cli.status import status
from onnxmill.cli.up import up
from onnxmill.errors import OnnxmillError
from onnxmill.system.debug import debugging
from onnxmill.system.garbage import collect_seldom

_INTERRUPTED = 130  # what Typer exits with after Ctrl-C

app = typer.Typer(
    name="onnxmill",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Exit codes: 0 done, 1 failed, 2 bad input, 3 refused by the gate.",
)

app.command()(export)
app.command()(up)
app.command()(generate)
app.command()(evaluate)
app.command()(check)
app.command()(status)
app.command()(bench)
app.command()(api)
app.command()(models.pull)
app.add_typer(models.app, name="models")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onnxmill {__version__}")
        raise typer.Exit


@app.callback()
def onnxmill(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """From a Hugging Face language model to finished answers in a bucket."""


def main() -> None:
    collect_seldom()
    show_logs()
    try:
        app()
    except SystemExit as ended:
        if ended.code == _INTERRUPTED:
            _say_how_to_resume()
        raise
    except Exception as error:
        if debugging():
            raise
        _fail(error)


def _say_how_to_resume() -> None:
    advice = ""
    if sys.argv[1:2] in (["generate"], ["evaluate"], ["export"], ["pull"]):
        command = shlex.join(["onnxmill", *sys.argv[1:]])
        advice = f" To resume, run the same command again:\n  {command}"
    print_note(f"Interrupted.{advice}")


def _fail(error: Exception) -> NoReturn:
    exit_code = 1
    if isinstance(error, OnnxmillError):
        message, exit_code = str(error), error.exit_code
    elif isinstance(error, OSError):
        message = str(error)
    else:
        message = (
            f"Unexpected {type(error).__name__}: {error}\n"
            "This may be a bug in onnxmill. Set ONNXMILL_DEBUG=1 to see where it happened."
        )
    print_note(f"Error: {message}")
    if "--json" in sys.argv:
        details = getattr(error, "details", {})
        print(json.dumps({"error": message, "exit_code": exit_code, **details}))
    sys.exit(exit_code)
