"""int8 is right on an x86 CPU without VNNI, which is what valgrind presents to a program."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxmill
from onnxmill.artifact import EXACT_INT8
from onnxmill.engine.runners.session import session_options

CPU_INFO = Path("/proc/cpuinfo")
HAS_VNNI = CPU_INFO.exists() and "vnni" in CPU_INFO.read_text()
TOKENS = list(range(3, 40))
WITHOUT_VNNI = """
import json, sys
import onnxruntime as ort
from onnxmill.engine.model import Model
from onnxmill.engine.runners.session import check_int8_is_exact
from onnxmill.errors import BadInputError

def refusal(attempt):
    try:
        attempt()
    except BadInputError as error:
        return str(error)

basic = ort.SessionOptions()
basic.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
own = {"session_config_entries": {"session.x64quantprecision": "0"}}
print(json.dumps({
    "own options": refusal(lambda: Model(sys.argv[1], 1, session_options=own, kernels="stock")),
    "plain options": refusal(lambda: check_int8_is_exact(ort.SessionOptions())),
    "basic level": refusal(lambda: Model(sys.argv[1], 1, session_options=basic, kernels="stock")),
    "logits": Model(sys.argv[1], 1, kernels="stock").logits(json.loads(sys.argv[2])).tolist(),
}))
"""


@pytest.mark.skipif(not HAS_VNNI, reason="needs a CPU with VNNI")
def test_a_cpu_with_vnni_is_spared_the_slow_entry():
    with pytest.raises(RuntimeError, match="does not have configuration"):
        session_options(None, threads=1).get_session_config_entry(EXACT_INT8)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs valgrind on x86"
)
def test_int8_is_exact_on_avx2_without_vnni(tiny_fp32, tiny_int8):
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", WITHOUT_VNNI]
    done = subprocess.run([*command, tiny_int8, str(TOKENS)], capture_output=True, check=True)
    seen = json.loads(done.stdout)

    assert seen["own options"] is None
    assert "overflow on this CPU" in seen["plain options"]
    assert "graph_optimization_level" in seen["basic level"]
    exact, native = (onnxmill.load(one, threads=1).logits(TOKENS) for one in (tiny_fp32, tiny_int8))
    # Two CPUs round a few activations differently, so compare their distances from fp32.
    assert np.abs(seen["logits"] - exact).mean() < 1.2 * np.abs(native - exact).mean()
