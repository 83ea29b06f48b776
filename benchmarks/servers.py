"""An S3 server and a Prefect server on loopback, for the benchmarks that run whole jobs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from onnxmill.pipeline.server import QUICK_START, local_server, prefect_settings
from tests.support.s3 import S3Server


@contextmanager
def running_servers() -> Iterator[tuple[Path, str]]:
    """A scratch folder and Prefect's URL. The environment points at both servers meanwhile."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(S3Server(folder / "s3"))
        os.environ.update(server.environment, ONNXMILL_CACHE=str(folder / "cache"))
        stack.enter_context(prefect_settings(QUICK_START | {"PREFECT_HOME": str(folder / "home")}))
        api = stack.enter_context(local_server(folder / "prefect"))
        stack.enter_context(prefect_settings({"PREFECT_API_URL": api}))
        httpx.get(f"{api}/health", timeout=600).raise_for_status()
        yield folder, api
