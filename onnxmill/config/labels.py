"""A list of labels, as people type it."""

import csv

from pydantic import BeforeValidator


def split_labels(typed: str) -> list[str]:
    """As lines of a CSV file, so a label with a comma goes in double quotes."""
    try:
        lines = list(csv.reader(typed.splitlines(), skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(str(error)) from None
    return [label.strip() for line in lines for label in line]


comma_separated = BeforeValidator(
    lambda given: split_labels(given) if isinstance(given, str) else given, list[str] | str | None
)
