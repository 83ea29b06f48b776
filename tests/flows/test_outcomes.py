"""What a deployment's run says of its end. `test_up.py` has `--watch` itself."""

import io
import logging

from prefect import flow, task
from rich.console import Console

from onnxmill.flows.export import export
from tests.flows.helpers import Api
from tests.flows.test_outage import run_with_a_slot


def test_a_mistake_is_told_once_and_is_not_taken_for_markup(prefect_api, tmp_path):
    state = run_with_a_slot(export, "mistake", source="/no[/INST]", store=str(tmp_path))
    shown = io.StringIO()
    for line in Api(prefect_api).logs(state):
        Console(file=shown, soft_wrap=True).print(line)  # as `--watch` does
    assert "/no[/INST]" in state.message and shown.getvalue().count(state.message) == 1
    assert "Traceback" not in shown.getvalue()


def test_other_flows_log_as_prefect_has_it(prefect_api, caplog):
    @flow
    def theirs():
        task(lambda: None, name="step")()

    with caplog.at_level(logging.INFO):
        theirs()
    assert caplog.messages.count("Finished in state Completed()") == 2
