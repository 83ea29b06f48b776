"""Installs each peer in an environment of its own, and converts a model with the peer's tools.

Everything is kept under the work folder, so only the first run pays for it.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxmill.engine.limits import choose_threads
from onnxmill.system import paths
from onnxmill.system.telemetry import opt_out

WORK = Path(os.environ.get("ONNXMILL_BENCHMARKS") or paths.cache_dir() / "benchmarks")

# Left alone, it would take every core of the machine, even under taskset.
LLAMA_THREADS = ("--threads", choose_threads())

_CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
# Pinned, since another requirement could draw in a newer build with CUDA.
_TORCH = next(pin for pin in _CONSTRAINTS.read_text().split() if pin.startswith("torch=="))
# The source package vendors llama.cpp. Only its library is built, for this CPU, and put where the
# bindings look for it: its server and tools take several times as long to compile.
_LLAMA_BUILD = {
    "cmake.source-dir": "vendor/llama.cpp",
    "build.targets": "llama",
    "cmake.define.GGML_NATIVE": "ON",
    "cmake.define.BUILD_SHARED_LIBS": "ON",
    "cmake.define.LLAMA_BUILD_COMMON": "OFF",
    "cmake.define.LLAMA_BUILD_APP": "OFF",
    "cmake.define.CMAKE_INSTALL_LIBDIR": "llama_cpp/lib",
    "cmake.define.CMAKE_INSTALL_RPATH": "@loader_path" if sys.platform == "darwin" else "$ORIGIN",
}
_PIP_ARGUMENTS = {
    "transformers": ["transformers", _TORCH],
    "genai": ["onnxruntime-genai", "onnx-ir", "transformers", "tqdm", _TORCH],
    "openvino": ["openvino-genai", "optimum-intel", "nncf", _TORCH],
    "gguf": ["gguf", "safetensors", "ml_dtypes"],
    "llama-cpp-python": [
        *("llama-cpp-python==0.3.38", "--no-binary=llama-cpp-python"),
        *(f"--config-settings={name}={value}" for name, value in _LLAMA_BUILD.items()),
    ],
}


def run(*command: object) -> str:
    opt_out()
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def python_for(peer: str) -> Path:
    folder = WORK / "environments" / peer
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        run(sys.executable, "-m", "venv", folder)
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", *_PIP_ARGUMENTS[peer])
        if peer == "openvino":
            run(folder / "bin/opt_in_out", "--opt_out")
            # Text needs none, and PyPI's build cannot be imported beside a CPU build of torch.
            run(python, "-m", "pip", "uninstall", "--yes", "torchvision")
        (folder / "installed").touch()
    return python


def openvino_model(model: Path, precision: str) -> Path:
    def command(out: Path) -> list[object]:
        # Groups of 64, since SmolLM2's widths are not multiples of the usual 128.
        groups = ["--group-size", 64] if precision == "int4" else []
        return [
            *(python_for("openvino").with_name("optimum-cli"), "export", "openvino"),
            *("--model", model, "--task", "text-generation-with-past"),
            *("--weight-format", precision, *groups, out),
        ]

    return _made(model, f"openvino-{precision}", command)


def genai_model(model: Path, variant: str) -> Path:
    """`variant` is int4, int8, or an int4 algorithm such as k_quant_mixed."""

    def command(out: Path) -> list[object]:
        plain = variant in ("int4", "int8")
        return [
            *(python_for("genai"), "-m", "onnxruntime_genai.models.builder"),
            *("-i", model, "-o", out, "-e", "cpu", "-c", WORK / "genai-cache"),
            *("-p", variant if plain else "int4", "--extra_options", "hf_token=false"),
            *([] if plain else [f"algo_config={variant}"]),
        ]

    return _made(model, f"genai-{variant}", command)


def llama_program(name: str) -> Path:
    """A tool that quantizes or scores. conda-forge's build is fair for that, but not for speed."""
    folder = WORK / "environments/llama.cpp"
    if not folder.exists():
        if not shutil.which("micromamba"):
            sys.exit("llama.cpp is installed with micromamba. Install that, or leave the peer out.")
        run("micromamba", "create", "-yq", "-p", folder, "-c", "conda-forge", "llama.cpp=*=cpu*")
    return folder / "bin" / name


def gguf_model(model: Path, kind: str, importance_text: Path | None = None) -> Path:
    """`kind` is F16, or a type that llama-quantize knows."""
    if kind == "F16":
        writer = Path(__file__).with_name("write_gguf.py")
        return _made(model, "F16.gguf", lambda out: [python_for("gguf"), writer, model, out])
    full, options = gguf_model(model, "F16"), []
    if importance_text:
        measure = [
            llama_program("llama-imatrix"),
            "-m",
            full,
            "-f",
            importance_text,
            "-c",
            512,
            *LLAMA_THREADS,
        ]
        matrix = _made(model, "imatrix.gguf", lambda out: [*measure, "--chunks", 24, "-o", out])
        options = ["--imatrix", matrix]
    name = f"{kind}{'-imatrix' if importance_text else ''}.gguf"
    quantize = llama_program("llama-quantize")
    return _made(model, name, lambda out: [quantize, *options, full, out, kind, choose_threads()])


def made_path(model: Path, name: str) -> Path:
    return WORK / "models" / model_name(model) / name


def model_name(model: Path) -> str:
    """A Hub snapshot is named after its commit, and the folder above it after the model."""
    model = model.resolve()
    return model.parents[1].name.split("--")[-1] if model.parent.name == "snapshots" else model.name


def _made(model: Path, name: str, command: Callable[[Path], Sequence[object]]) -> Path:
    out = made_path(model, name)
    if not out.exists():
        partial = out.with_name(f"partial-{name}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        run(*command(partial))
        partial.rename(out)
    return out
