"""`fix --command`: the user's own tool or device, as a stack that only says yes or no."""

from collections.abc import Sequence

from reflite.backends.process.tool import Done, ended, run_tool, split_command
from reflite.errors import UsageError
from reflite.model.graph import Model
from reflite.targets.stack import Compiled, Stack

_SHELL_OPERATORS = ("&&", "||", "|", ";", ">", ">>", "<", "2>", "2>&1", ">/dev/null", "2>/dev/null")


class Command(Stack):
    """It gets each candidate's path in place of {}, or else as its last word. Exit status 0 accepts."""

    name = "command"
    label = "command"
    is_compiler = True

    def __init__(self, command: str | Sequence[str]) -> None:
        try:
            words = [word.replace("{}", "{model}") for word in split_command(command)]
        except ValueError as error:
            raise UsageError(f"Cannot read the command: {error}. Check its quotes.") from None
        if not words:
            raise UsageError("The command is empty. Give one such as 'vela {}'.")
        if operator := next((word for word in words if word in _SHELL_OPERATORS and isinstance(command, str)), None):
            raise UsageError(
                f"The command has {operator}, and no shell is used. Put it in a script: 'sh judge.sh {{}}'."
            )
        self._words = words if any("{model}" in word for word in words) else [*words, "{model}"]
        self._answers: dict[tuple[str, ...], Done] = {}

    def unknowns(self) -> Sequence[str]:
        return ["what the command makes of it"]

    def missing(self) -> str | None:
        return None

    def compile(self, model: Model) -> Compiled:
        done = run_tool(self._words, model, answers=self._answers)
        return Compiled(None if done.status == 0 else ended(done))
