"""export → generate, for a model that is not published yet."""

from prefect import flow, tags

from onnxmill.artifact import Precision
from onnxmill.batch.summary import Summary
from onnxmill.flows.automations import SUBFLOW_TAG
from onnxmill.flows.export import export
from onnxmill.flows.generate import generate
from onnxmill.tasks.common import explained, require_lasting_paths
from onnxmill.tasks.export import check_input, choose_version


@flow(name="export-and-generate", persist_result=False)
@explained
def export_and_generate(
    source: str,
    input: str,
    output: str,
    revision: str | None = None,
    precision: Precision | None = None,
    trust_remote_code: bool | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    limit: int | None = None,
    store: str | None = None,
) -> Summary:
    """Publish a model unless it is up to date, then answer a file of prompts with it.

    Args:
        source: A recipe's name or file, a Hub id, a folder or an s3:// prefix.
        input: A prompt file, or a folder or s3:// prefix of them.
        output: The job's folder or s3:// prefix. A rerun resumes there.
        revision: A Hub branch, tag or commit. Empty fields keep the recipe's values.
        precision: By default int8.
        trust_remote_code: Let the model's own Python code run, offline, to check the artifact.
        max_tokens: The longest answer, for rows that do not say.
        temperature: The temperature, for rows that do not say. 0 is greedy.
        limit: Answer only this many rows, to try a job out.
        store: The registry: a folder or s3://bucket/prefix.
    """
    require_lasting_paths(store, input=input, output=output)
    check_input(input)
    with tags(SUBFLOW_TAG):
        model = export(
            source,
            revision=revision,
            precision=precision,
            trust_remote_code=trust_remote_code,
            store=store,
        )
        return generate(
            input=input,
            model=choose_version(output, model, store),
            output=output,
            store=store,
            max_tokens=max_tokens,
            temperature=temperature,
            limit=limit,
        )
