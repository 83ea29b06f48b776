"""How a job's files become prompts, and the forms in which they come back."""

from typing import Literal, TypeAlias

from pydantic import Field

from onnxmill.config.declarations import StrictKeys

Format: TypeAlias = Literal["jsonl", "csv", "parquet", "xlsx"]


class ReadingSettings(StrictKeys):
    prompt_column: str | None = Field(None, description="The column that holds the prompt.")
    template: str | None = Field(None, description='A prompt over columns: "Sum up: {text}".')
    system: str | None = Field(None, description="A system message for chats that have none.")
    raw: bool = Field(False, description="Send simple prompts as they are, not as a user turn.")
    encoding: str | None = Field(None, description="The input's encoding, if it is not detected.")
    id_column: str | None = Field(None, description="The column that holds each row's id.")
    split: str | None = Field(None, description="The split of a data set to read, such as test.")
    sheet: str | None = Field(None, description="The sheet of a workbook to read.")
