"""Adds the compiled kernel library to the build. Everything else is in pyproject.toml."""

import platform
import runpy
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

KERNELS = Path("onnxmill/kernels")
# Not imported, since the package's dependencies are not there while it is built.
builder = runpy.run_path(str(KERNELS / "build.py"))


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        folder = KERNELS if self.editable_mode else self.build_lib / KERNELS
        builder["compile_library"](folder / builder["LIBRARY_NAME"])


class WheelForAnyPython(bdist_wheel):
    """ONNX Runtime loads the library, so it depends on the platform and not on Python."""

    def get_tag(self) -> tuple[str, str, str]:
        # A Python for both kinds of Mac would claim both, and the library is for this one.
        return "py3", "none", super().get_tag()[2].replace("universal2", platform.machine())


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


if builder["is_supported"]():
    commands = {"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython}
    setup(distclass=PlatformDistribution, cmdclass=commands)
else:
    setup()  # The engine then runs on ONNX Runtime's own operators.
