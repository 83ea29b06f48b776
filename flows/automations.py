"""What the Prefect server does about our runs when no process of ours is left to do it."""

from datetime import timedelta

from prefect.blocks.webhook import Webhook
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.events import EventTrigger, Posture
from prefect.events.actions import CallWebhook, ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore
from prefect.types import SecretDict
from pydantic import SecretStr

from onnxmill.errors import BadInputError

# Deployments' runs carry this tag. Their subflows carry the other, so one fault is one alert.
TAG = "onnxmill"
SUBFLOW_TAG = "onnxmill-subflow"
# Four missed heartbeats.
SILENCE = timedelta(minutes=2)

_WEBHOOK_BLOCK = "onnxmill-alerts"
# Every value goes through `tojson`, so a reason with quotes in it stays one string.
_PAYLOAD = """{
  "text": {{ (flow.name ~ " run " ~ event.resource.name ~ ": "
    ~ event.resource["prefect.state-name"] ~ ". " ~ event.resource["prefect.state-message"])
    | replace("&", "&amp;") | replace("<", "&lt;") | replace(">", "&gt;") | tojson }},
  "flow": {{ flow.name | tojson }},
  "run": {{ event.resource.name | tojson }},
  "run_id": {{ flow_run.id | string | tojson }},
  "state": {{ event.resource["prefect.state-name"] | tojson }},
  "reason": {{ event.resource["prefect.state-message"] | tojson }},
  "url": {{ flow_run | ui_url | tojson }}
}"""


def install(webhook: str | None) -> None:
    """An alert that was installed earlier stays, if no webhook is given."""
    watch_heartbeats()
    if webhook:
        alert_on_failure(webhook)


def watch_heartbeats(silence: timedelta = SILENCE) -> None:
    """A run whose process died would otherwise stay Running, and keep its concurrency slot."""
    message = (
        f"No heartbeat for {silence.total_seconds():.0f} seconds: the worker died or lost its "
        "network. Finished work is kept, and the next run resumes from it."
    )
    _install(
        AutomationCore(
            name="onnxmill: crash silent runs",
            trigger=EventTrigger(
                match={"prefect.resource.id": "prefect.flow-run.*"},
                match_related=_tagged(TAG, SUBFLOW_TAG),
                after={"prefect.flow-run.heartbeat"},
                expect={"prefect.flow-run.*"},
                for_each={"prefect.resource.id"},
                posture=Posture.Proactive,
                within=silence,
            ),
            actions=[ChangeFlowRunState(state=StateType.CRASHED, name="Crashed", message=message)],
        )
    )


def alert_on_failure(url: str) -> None:
    """Has the server POST to `url` whenever a run is refused, fails or crashes."""
    check_webhook(url)
    block = Webhook(
        url=SecretStr(url), headers=SecretDict({"Content-Type": "application/json"})
    ).save(_WEBHOOK_BLOCK, overwrite=True)
    _install(
        AutomationCore(
            name="onnxmill: alert on failure",
            trigger=EventTrigger(
                match={
                    "prefect.resource.id": "prefect.flow-run.*",
                    "prefect.state-type": [StateType.FAILED.value, StateType.CRASHED.value],
                },
                match_related=_tagged(TAG),
                expect={"prefect.flow-run.*"},
                for_each={"prefect.resource.id"},
            ),
            actions=[CallWebhook(block_document_id=block, payload=_PAYLOAD)],
        )
    )


def check_webhook(url: str) -> None:
    if not url.startswith(("http://", "https://")):
        # The URL itself is a secret, so it is not repeated.
        raise BadInputError("The webhook must be a URL that starts with https:// or http://.")


def _tagged(*tags: str) -> dict[str, str | list[str]]:
    return {
        "prefect.resource.role": "tag",
        "prefect.resource.id": [f"prefect.tag.{tag}" for tag in tags],
    }


def _install(automation: AutomationCore) -> None:
    """An unchanged one is left alone: a new one would not know the runs that it is watching."""
    wanted = automation.model_dump()
    with get_client(sync_client=True) as client:
        existing = client.read_automations_by_name(automation.name)
        if [each.model_dump(include=set(wanted)) for each in existing] != [wanted]:
            # Not `update_automation`: it leaves out defaults that the server insists on.
            client.create_automation(automation)
            for outdated in existing:
                client.delete_automation(outdated.id)
