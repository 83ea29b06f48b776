"""Reads a recipe's `gate.tasks`, so that a mistake in one shows before anything is downloaded."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxmill.config.gate import GateSettings
from onnxmill.config.gate_task import GateTask
from onnxmill.config.job import JobSettings
from onnxmill.engine.request import Request
from onnxmill.errors import BadInputError
from onnxmill.evaluation.metrics import Expected
from onnxmill.evaluation.task import Task
from onnxmill.prompts.files import list_input
from onnxmill.prompts.system_file import system_text

_FLAGS = "|".join(key.replace("_", "-") for key in GateTask.model_fields)
_FLAG = re.compile(rf"(?<![\w/-])--({_FLAGS})(?![\w-])")


class Question(NamedTuple):
    where: str
    request: Request
    cell: Any
    expected: Expected


@dataclass(frozen=True)
class ReadTask:
    keys: GateTask
    questions: list[Question]

    def identity(self) -> dict[str, object]:
        """All that decides its result: the rows themselves, and not the place of their file."""
        return self.keys.judged_by | {
            "rows": [repr((one.request, one.cell)) for one in self.questions]
        }


def read_tasks(settings: GateSettings) -> list[ReadTask]:
    return [read_task(keys) for keys in settings.tasks]


def read_task(keys: GateTask) -> ReadTask:
    try:
        return ReadTask(keys, _questions(keys))
    except BadInputError as error:
        # The readers speak of a job's flags, which are keys here.
        problem = _FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", str(error))
        raise type(error)(f"gate.tasks, {keys.name}: {problem}") from None


def _questions(keys: GateTask) -> list[Question]:
    stated = keys.model_dump(include=set(JobSettings.model_fields))
    settings = JobSettings(**stated | {"system": system_text(keys.system, keys.system_file)})
    files, questions = list_input(keys.prompts, keys.split), []
    for one in Task(files, keys.expected, keys.metric, settings, keys.limit).examples():
        if one.row.fault:  # It would count against every model alike.
            raise BadInputError(f"{one.row.where}: {one.row.fault.message}")
        if one.row.request and one.expected:
            request = one.row.request.seeded(keys.seed, one.row.id)
            questions.append(Question(one.row.where, request, one.cell, one.expected))
    return questions
