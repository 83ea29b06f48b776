"""Where tasks find the terminal's progress display, when a command runs their flow.

It imports no Prefect, so that the command line can set it up while Prefect is still loading.
"""

from contextvars import ContextVar

from onnxmill.progress import Progress, silent

terminal_progress: ContextVar[Progress] = ContextVar("terminal_progress", default=silent)
