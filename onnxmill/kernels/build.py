"""Compiles the C library with the `ziglang` package, so that no system compiler is needed.

python onnxmill/kernels/build.py [--check]

The package's build runs this file by itself, so it imports only the standard library.
"""

import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIBRARY_NAME = "libonnxmill.dylib" if sys.platform == "darwin" else "libonnxmill.so"
SOURCES = Path(__file__).with_name("c")

_MACHINES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {"linux": "linux-gnu.2.17", "darwin": "macos.13.0"}
_AVX2 = "baseline+avx2+fma+prfchw"
_AVX512 = f"{_AVX2}+avx512f+avx512bw+avx512dq+avx512vl"
_TARGETS = {
    "x86_64": {
        "avx512_vnni": f"{_AVX512}+avx512vnni",
        "avx512": _AVX512,
        "avx_vnni": f"{_AVX2}+avxvnni",
        "avx2": _AVX2,
    },
    "aarch64": {"neon_dot": "baseline+dotprod"},
}
_FLAGS = [
    *("-std=gnu23", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"),
    "-fno-strict-aliasing",  # Pages and tiles are bytes that are read as several types.
    "-ffp-contract=off",  # A multiply-add that only some targets fused would change their bits.
    "-Wno-psabi",  # No vector is passed to a function that is not inlined.
]
WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wno-missing-field-initializers"]


def is_supported() -> bool:
    return sys.platform in _SYSTEMS and platform.machine() in _MACHINES


def host_triple() -> str:
    return f"{_MACHINES[platform.machine()]}-{_SYSTEMS[sys.platform]}"


def compile_objects(folder: Path, triple: str, flags: Sequence[str] = ()) -> list[Path]:
    """The micro-kernels once for each target, and the rest for any CPU of the architecture."""
    jobs: dict[Path, list[str | Path]] = {
        folder / f"{name}.o": [f"-mcpu={cpu}", f"-DTARGET={name}", SOURCES / "micro/target.c"]
        for name, cpu in _TARGETS[triple.partition("-")[0]].items()
    }
    for source in sorted(SOURCES.glob("*.c")):
        jobs[folder / f"{source.stem}.o"] = ["-mcpu=baseline", source]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda out: zig(triple, *_FLAGS, *flags, "-c", *jobs[out], "-o", out), jobs))
    return list(jobs)


def compile_library(out: Path, triple: str | None = None, flags: Sequence[str] = ()) -> None:
    triple = triple or host_triple()
    # Beside the result, which replaces the old file whole: a running process may have that mapped.
    with tempfile.TemporaryDirectory(dir=out.parent) as name:
        objects, linked = compile_objects(Path(name), triple, flags), Path(name, out.name)
        zig(triple, "-mcpu=baseline", "-O2", "-g0", *flags, "-shared", *objects, "-o", linked)
        linked.replace(out)


def zig(triple: str, *arguments: str | Path) -> None:
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", "-target", triple, *arguments], check=True
    )


def _check_warnings() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for machine in _TARGETS:
            flags = [*WARNINGS, "-Werror", "-Xclang", "-disable-llvm-passes", "-emit-llvm"]
            compile_objects(Path(folder), f"{machine}-{_SYSTEMS['linux']}", flags)


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        _check_warnings()
    else:
        compile_library(Path(__file__).with_name(LIBRARY_NAME))
