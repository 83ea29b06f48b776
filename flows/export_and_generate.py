"""export → generate, for a model that is not published yet."""

from typing import Any

from prefect import flow, tags

from onnxmill.batch.summary import Summary
from onnxmill.config.job import JobParameters
from onnxmill.config.recipe import ExportParameters
from onnxmill.flows.automations import SUBFLOW_TAG
from onnxmill.flows.export import export
from onnxmill.flows.generate import generate
from onnxmill.flows.parameters import with_parameters
from onnxmill.tasks.common import completed, require_lasting_paths, with_failure_states
from onnxmill.tasks.export import check_input, choose_version
from onnxmill.tasks.logs import log_outcome

_PARAMETERS = (
    *("source", "input", "output", "revision", "precision", "trust_remote_code"),
    *("max_tokens", "temperature", "limit", "store", "base", "split"),
)


@flow(name="export-and-generate", persist_result=False)
@with_failure_states
@with_parameters(ExportParameters, JobParameters, positional=_PARAMETERS, no_others=True)
def export_and_generate(input: str, output: str, store: str | None, **given: Any) -> Summary:
    """Publish a model unless it is up to date, then answer a file of prompts with it."""
    require_lasting_paths(store, input=input, output=output)
    check_input(input, given["split"])
    for_export = {name: given.pop(name) for name in given.keys() & ExportParameters.model_fields}
    with tags(SUBFLOW_TAG):
        model = export(store=store, **for_export)
        log_outcome(model.text())  # `--watch` shows nothing of a subflow's logs.
        version = choose_version(output, model, store)
        summary: Summary = generate(input, version, output, store, **given)
    return completed(summary, summary.text())
