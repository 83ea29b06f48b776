import logging
import os
import signal
import tempfile

import pytest

pytest_plugins = [
    "tests.support.faults",
    "tests.support.hub",
    "tests.support.models",
    "tests.support.prefect_server",
    "tests.support.s3",
]


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Test workers share the cores, and idle threads that spin would take them from each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # transformers reads this one as it is imported, which is before any fixture runs.
    modules = tempfile.TemporaryDirectory(prefix="onnxmill-test-modules-")
    config.add_cleanup(modules.cleanup)
    os.environ["HF_MODULES_CACHE"] = modules.name


def pytest_report_header():
    from tests.support.s3 import find_weed  # Later than pytest's own import of the plugin.

    if find_weed():
        return "S3 server: SeaweedFS"
    return "S3 server: moto, because SeaweedFS is not installed (`make tools` needs micromamba)"


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keeps every test out of the user's own store and caches."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("ONNXMILL_CACHE", "ONNXMILL_STORE"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield


@pytest.fixture
def warnings_logged():
    """Not `caplog`: the command line stops our records from reaching the root logger."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("onnxmill").addHandler(handler)
    yield messages
    logging.getLogger("onnxmill").removeHandler(handler)
