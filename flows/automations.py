"""What the Prefect server does about our runs when no process of ours is left to do it."""

import logging
from contextlib import suppress
from datetime import timedelta
from typing import cast
from uuid import UUID

from prefect.blocks.webhook import Webhook
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.events import EventTrigger, Posture
from prefect.events.actions import CallWebhook, ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore
from prefect.types import SecretDict
from pydantic import SecretStr

from onnxmill.errors import BadInputError
from onnxmill.store.manifest import fingerprint

logger = logging.getLogger(__name__)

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
    block = _webhook_block(url)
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


def _webhook_block(url: str) -> UUID:
    """One that has this URL already stays, with any headers that people have added to it."""
    with suppress(ValueError):  # There is none yet.
        saved = cast(Webhook, Webhook.load(_WEBHOOK_BLOCK))
        if saved.url.get_secret_value() == url:
            return cast(UUID, saved.save(_WEBHOOK_BLOCK, overwrite=True))
    headers = SecretDict({"Content-Type": "application/json"})
    return cast(
        UUID, Webhook(url=SecretStr(url), headers=headers).save(_WEBHOOK_BLOCK, overwrite=True)
    )


def _install(automation: AutomationCore) -> None:
    """An unchanged one is left alone: a new one would not know the runs that it is watching."""
    wanted = _signature(automation)
    with get_client(sync_client=True) as client:
        existing = client.read_automations_by_name(automation.name)
        if any(each.enabled and _signature(each) == wanted for each in existing):
            return
        if any(_signature(each) not in (wanted, each.description) for each in existing):
            logger.warning(
                "The automation %r was edited or is not onnxmill's, so it stays as it is. "
                "Delete or rename it to get onnxmill's own.",
                automation.name,
            )
            return
        # Not `update_automation`: it leaves out defaults that the server insists on.
        client.create_automation(automation.model_copy(update={"description": wanted}))
        for outdated in existing:
            client.delete_automation(outdated.id)


def _signature(automation: AutomationCore) -> str:
    """The description that we give an automation. It no longer fits one that has been edited."""
    fields = set(AutomationCore.model_fields) - {"description", "enabled"}
    content = automation.model_dump(mode="json", include=fields, exclude_defaults=True)
    digest = fingerprint(automation=content)[:12]
    return f"onnxmill keeps this automation up to date until you edit it ({digest})."
