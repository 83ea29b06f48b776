"""The `schedule:` key of recipes and inboxes."""

from typing import Self
from zoneinfo import available_timezones

from pydantic import Field, field_validator, model_validator

from onnxmill.config.declarations import StrictKeys
from onnxmill.config.files import nearest_name


class Schedule(StrictKeys):
    cron: str | None = Field(None, description='When to run, such as "0 3 * * *".')
    interval: int | None = Field(None, gt=0, description="Seconds from one run to the next.")
    timezone: str = Field("UTC", description="The zone that `cron` is read in.")

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        if zone != "UTC" and zone not in (zones := available_timezones()):
            nearest = nearest_name(zone, sorted(zones))
            hint = f"Did you mean `{nearest}`?" if nearest else "Write it like Europe/Paris"
            raise ValueError(f"{zone!r} is not a time zone. {hint}")
        return zone

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("give either `cron` or `interval`")
        return self
