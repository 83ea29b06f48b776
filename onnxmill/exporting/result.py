"""What an export tells its caller."""

from onnxmill.artifact import Precision, Provider
from onnxmill.exporting.plan import Work
from onnxmill.gate.figures import Figures
from onnxmill.store.task_score import TaskScore
from onnxmill.system.resources import format_size
from onnxmill.system.versioned import Frozen


class ExportResult(Frozen):
    """The version that an export published or found, and the gate's verdict on it."""

    name: str
    version: str
    ref: str
    work: Work
    reason: str
    tag: str
    # Not `version`, if somebody has rolled the tag back.
    tagged_version: str | None
    precision: Precision
    provider: Provider
    size: int
    revision: str
    parity: Figures | None
    verdict: str
    uri: str
    report: str
    tasks: tuple[TaskScore, ...] = ()

    def line(self) -> str:
        kl = f", mean KL {self.parity.mean_kl:.2g}" if self.parity else ""
        return f"{self.ref}{kl}, report {self.report}"

    def text(self) -> str:
        headline = {"build": "Published", "validate": "Validated again", "nothing": "Up to date"}
        tag = f"{self.name}:{self.tag}"
        if self.tagged_version != self.version:
            moved = f"moved to {self.tagged_version}" if self.tagged_version else "removed"
            tag += (
                f" was {moved} by hand, and that stands. "
                f"To undo it: onnxmill models tag {self.ref} {self.tag}"
            )
        tasks = "".join(f"  Task    {task.text()}\n" for task in self.tasks)
        return (
            f"{headline[self.work]}: {self.ref} "
            f"({self.precision} for {self.provider}, {format_size(self.size)})\n"
            f"  Tag     {tag}\n"
            f"  Parity  {self.verdict}\n{tasks}"
            f"  Files   {self.uri}\n"
            f"  Report  {self.report}"
        )
