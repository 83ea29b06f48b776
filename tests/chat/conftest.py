import json
import shutil
from functools import cache

import pytest

from tests.api.conftest import _no_key, serve  # noqa: F401 (fixtures)
from tests.chat.speaker import Speaker
from tests.chat.templates import FAMILIES


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    return cache(lambda name: Speaker(tmp_path_factory.mktemp("speaker"), FAMILIES[name]))


@pytest.fixture(scope="session")
def tiny_thinker(tiny_int8, tmp_path_factory):
    """The tiny model, under a template that has thinking and tools."""
    folder = shutil.copytree(tiny_int8, tmp_path_factory.mktemp("thinker") / "thinker")
    file = folder / "tokenizer_config.json"
    template = {"chat_template": FAMILIES["qwen3"].template}
    file.write_text(json.dumps(json.loads(file.read_text()) | template))
    return folder
