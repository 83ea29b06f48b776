"""A machine on which onnxmill was installed without its kernel library."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import onnxmill
from onnxmill.engine import kernel_choice
from onnxmill.kernels import library
from onnxmill.kernels.build import LIBRARY_NAME


@contextmanager
def without_library(copy_for_children=None):
    """Child processes lack it too if they are given a folder for a copy of the package."""
    kernel_choice._warn_once.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "LIBRARY", library.LIBRARY.with_name("missing"))
        if copy_for_children:
            package, ignore = Path(onnxmill.__file__).parent, shutil.ignore_patterns(LIBRARY_NAME)
            shutil.copytree(package, copy_for_children / package.name, ignore=ignore)
            patch.setenv("PYTHONPATH", str(copy_for_children))
        yield
