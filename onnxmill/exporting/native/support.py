"""Whether the native exporter can build a model. It is quick to import, for early refusals."""

from pathlib import Path

from onnxmill.artifact import Precision, Provider
from onnxmill.config.targets import check_target
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.graph.providers import check_provider


def check_support(folder: Path, precision: Precision, provider: Provider) -> None:
    """Refuse what we cannot build, from `config.json` alone."""
    check_target(precision, provider)
    architecture, _ = describe(Config.read(folder))
    check_provider(architecture, provider)
