"""A list of labels, as people type it."""

import csv

from pydantic import BeforeValidator


def split_labels(typed: str) -> list[str]:
    """As one line of a CSV file, so a label with a comma goes in double quotes."""
    return [label.strip() for line in csv.reader([typed], skipinitialspace=True) for label in line]


comma_separated = BeforeValidator(
    lambda given: split_labels(given) if isinstance(given, str) else given, list[str] | str | None
)
