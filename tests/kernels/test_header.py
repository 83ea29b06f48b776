"""What our C declares of ONNX Runtime's API, held against the real header by the compiler."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from onnxmill.kernels import build

TOOLS = Path(__file__).parents[2] / ".tools"
OURS = (build.SOURCES / "ort.h").read_text()
STRUCTS = {
    "OrtApiBase": r"typedef struct \{([^}]*)\} OrtApiBase;",
    "OrtCustomOp": r"struct OrtCustomOp \{([^}]*)\};",
}
# The cast warns unless both functions take and give as many values, of the same sizes.
MACROS = """
#define SAME_CALL(ours, Real, name) (void)(__typeof__(ours))((Real *)0)->name;
#define FUNCTION(position, result, name, ...) \\
    static_assert(offsetof(OrtApi, name) == position * sizeof(void *)); \\
    SAME_CALL(result (*)(__VA_ARGS__), OrtApi, name)
#define MEMBER(Real, name) \\
    static_assert(offsetof(Real, name) == offsetof(Our##Real, name)); \\
    static_assert(sizeof(((Real *)0)->name) == sizeof(((Our##Real *)0)->name)); \\
    SAME_CALL(((Our##Real *)0)->name, Real, name)
"""


@pytest.fixture(scope="module")
def real_header():
    found = next(TOOLS.glob("include/onnxruntime/**/onnxruntime_c_api.h"), None)
    if not found:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("ONNX Runtime's header is missing: `make tools` installs it, with micromamba.")
    return found


def disagree(ours, real_header, folder):
    """Compiles one file with both headers, where ours has other names, and checks on each name."""
    constants = set(re.findall(r"(\w+) = \d+", ours)) - {"ORT_VERSION"}
    checks = ["ORT_FUNCTIONS(FUNCTION)", "static_assert(ORT_VERSION <= ORT_API_VERSION);"]
    checks += [f"static_assert((int){name} == (int)Our{name});" for name in constants]
    for struct, pattern in STRUCTS.items():
        for declaration in re.search(pattern, ours)[1].split(";"):
            names = re.findall(r"\(\*(\w+)\)", declaration) or re.findall(r"\w+", declaration)[1:]
            checks += [f"MEMBER({struct}, {name})" for name in names]
    renamed = re.sub(rf"\b({'|'.join([*constants, *STRUCTS])})\b", r"Our\1", ours)
    (folder / "ours.h").write_text(renamed)
    includes = f'#include "{real_header}"\n#include "ours.h"\n'
    (source := folder / "both.c").write_text(
        "\n".join([includes, MACROS, "void check(void) {", *checks, "}"])
    )
    flags = ["-std=gnu23", "-Werror=cast-function-type-mismatch", "-c", "-o", folder / "both.o"]
    try:
        build.zig(build.host_triple(), *flags, source)
    except subprocess.CalledProcessError:
        return True
    return False


def test_positions_calls_layouts_and_constants_are_the_real_ones(real_header, tmp_path):
    assert not disagree(OURS, real_header, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("X(274,", "X(273,", "KernelContext_ParallelFor"),
        ("CreateStatus, int,", "CreateStatus, int, int,", "cast-function-type"),
        ("OrtFunction KernelCompute;", "", "KernelDestroy"),
        ("ORT_FAIL = 1", "ORT_FAIL = 3", "ORT_FAIL"),
    ],
)
def test_a_mistake_would_be_seen(real_header, tmp_path, capfd, right, wrong, named):
    assert disagree(OURS.replace(right, wrong), real_header, tmp_path)
    assert named in capfd.readouterr().err
