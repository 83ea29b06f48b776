"""Builds of the `source` that a test file defines."""

import pytest

from tests.support.models import build


@pytest.fixture(scope="module")
def fp32(source):
    return build(source, source.with_name("fp32"), "fp32")


@pytest.fixture(scope="module")
def int8(source):
    """At int8, a value that was computed another way soon changes the text."""
    return build(source, source.with_name("int8"), "int8")


@pytest.fixture(params=["onnxmill", "stock"])
def kernels(request):
    return request.param
