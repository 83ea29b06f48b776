"""What a user asks of an evaluation. Each field is a flag and a flow parameter of the same name."""

from typing import Literal, TypeAlias

Metric: TypeAlias = Literal["exact", "number", "contains", "json"]
