import os

import pytest

pytest_plugins = [
    "tests.support.faults",
    "tests.support.hub",
    "tests.support.models",
    "tests.support.prefect_server",
    "tests.support.s3",
]


def pytest_configure():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keeps every test out of the user's own store and caches."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("ONNXMILL_CACHE", "ONNXMILL_STORE", "HF_MODULES_CACHE"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield
