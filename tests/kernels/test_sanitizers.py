"""The cases and the damage, under AddressSanitizer and UndefinedBehaviorSanitizer.

zig's clang instruments the code. It has no runtime for addresses, so gcc links its own.
"""

import shutil
import subprocess
from collections import Counter
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import pytest

from onnxmill.kernels import build
from tests.kernels.cases import CASES
from tests.kernels.damage import REFUSALS, check_refusals, fuzzed_call
from tests.kernels.driver import compile_driver, drivers
from tests.kernels.machines import Refused, lacking
from tests.kernels.matrices import random_matrix

FLAGS = [
    *("-O0", "-g"),  # This keeps every access, and compiles in a quarter of the time.
    *("-Xclang", "-fsanitize=address"),  # zig would drop the plain flag without a word.
    *("-fsanitize=undefined", "-fno-sanitize-recover=all", "-fno-sanitize-trap=all"),
    "-fno-sanitize=function",  # gcc's runtime lacks this one.
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    ask = ["gcc", "-print-file-name=libasan.so"]
    if not shutil.which("gcc") or not Path(subprocess.check_output(ask, text=True)[:-1]).exists():
        lacking("The sanitizers need gcc with libasan.")
    folder = tmp_path_factory.mktemp("sanitized")
    objects = compile_driver(folder, build.host_triple(), FLAGS)
    link = ["gcc", "-fsanitize=address,undefined", *objects, "-lm", "-o", folder / "driver"]
    subprocess.run(link, check=True)
    return folder / "driver"


@pytest.fixture
def machines(program):
    with drivers(program) as by_target:
        yield list(by_target.values())


def test_the_cases(machines):
    for make, machine in product(CASES.values(), machines):
        make().check(make().run(machine))


def test_wrong_calls_are_refused_before_any_bad_access(machines):
    for refusal in REFUSALS:
        check_refusals(machines[0], *refusal)


def test_calls_damaged_at_random(machines):
    random, outcomes = np.random.default_rng(0), Counter()
    for machine in islice(cycle(machines), 1000):
        operator, call = fuzzed_call(machine, random)
        try:
            machine.run(operator, call)
            outcomes["ran"] += 1
        except Refused as error:
            outcomes[str(error)] += 1
    assert outcomes["ran"] > 200  # Enough get past the checks,
    assert len(outcomes) > 20  # and most checks are met.


def test_an_overflow_would_be_seen(program, capfd):
    """Packing trusts its caller, so it reads past a part that is one byte short."""
    matrix = random_matrix(np.random.default_rng(0), "int8", 16, 64)
    matrix.parts["codes"] = matrix.parts["codes"].ravel()[:-1]
    with pytest.raises(AssertionError, match="driver ended"), drivers(program) as by_target:
        next(iter(by_target.values())).pack({"matrix": matrix})
    assert "AddressSanitizer" in capfd.readouterr().err
