"""A multimodal config keeps some of what the tokenizer needs with its text model."""

import json
import shutil

import pytest

from onnxmill.source.tokenizer_files import convert_tokenizer
from tests.support.models import EOS


@pytest.mark.parametrize(("outer", "end"), [(None, 9), (11, 11)])
def test_the_text_models_end_token_counts_unless_the_whole_has_one(
    tiny_source, tmp_path, outer, end
):
    model = shutil.copytree(tiny_source, tmp_path / "model")
    config = {"eos_token_id": outer, "text_config": {"eos_token_id": 9}}
    (model / "config.json").write_text(json.dumps(config))
    assert convert_tokenizer(model).special.eos_token_ids == (EOS, end)
