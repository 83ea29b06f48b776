"""A job's parameters, from what a flow that runs jobs was given."""

from typing import Any

from onnxmill.config.files import validated
from onnxmill.config.job import with_line_breaks
from onnxmill.prompts.system_file import Parameters, with_system_text
from onnxmill.system.paths import default_store
from onnxmill.tasks.common import require_lasting_paths


def job_parameters(kind: type[Parameters], given: dict[str, Any], flow: str) -> Parameters:
    store, stop = given["store"], given["stop"]
    message = {"system_file": given["system_file"]} if given["system_file"] else {}
    require_lasting_paths(store, input=given["input"], output=given["output"], **message)
    stop = with_line_breaks(stop) if isinstance(stop, str) else stop  # as in -p stop='\n'
    fields = given | {"store": store or default_store(), "stop": stop}
    return with_system_text(validated(kind, fields, flow))
