"""Release 0.2.0's example imported `prefect_api` from here."""

from onnxmill.pipeline.server import prefect_api

__all__ = ["prefect_api"]
