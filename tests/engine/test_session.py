"""int8 is right on an x86 CPU without VNNI, which is what valgrind presents to a program."""

import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

import onnxmill
from onnxmill.artifact import EXACT_INT8
from onnxmill.engine.session import session_options

TOKENS = list(range(3, 40))
WITHOUT_VNNI = """
import json, sys
import onnxruntime as ort
from onnxmill.engine.model import Model
from onnxmill.engine.session import check_int8_is_exact
from onnxmill.errors import BadInputError

def refusal(attempt):
    try:
        attempt()
    except BadInputError as error:
        return str(error)

basic = ort.SessionOptions()
basic.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
print(json.dumps({
    "plain options": refusal(lambda: check_int8_is_exact(ort.SessionOptions())),
    "basic level": refusal(lambda: Model(sys.argv[1], 1, session_options=basic)),
    "logits": Model(sys.argv[1], 1).logits(json.loads(sys.argv[2])).tolist(),
}))
"""


def test_the_entry_joins_a_callers_own_options():
    own = ort.SessionOptions()
    own.add_session_config_entry("session.intra_op.allow_spinning", "0")
    own.add_session_config_entry(EXACT_INT8, "0")
    merged = session_options(own, threads=1)
    assert merged.get_session_config_entry(EXACT_INT8) == "1"
    assert merged.get_session_config_entry("session.intra_op.allow_spinning") == "0"


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs valgrind on x86"
)
def test_int8_is_exact_on_avx2_without_vnni(tiny_fp32, tiny_int8):
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", WITHOUT_VNNI]
    done = subprocess.run([*command, tiny_int8, str(TOKENS)], capture_output=True, check=True)
    seen = json.loads(done.stdout)

    assert "overflow on this CPU" in seen["plain options"]
    assert "graph_optimization_level" in seen["basic level"]
    exact, native = (onnxmill.load(one, threads=1).logits(TOKENS) for one in (tiny_fp32, tiny_int8))
    # Two CPUs round a few activations differently, so compare their distances from fp32.
    assert np.abs(seen["logits"] - exact).mean() < 1.2 * np.abs(native - exact).mean()
