"""What a fault does, and the verdict that follows from the worst one."""

from collections.abc import Iterable
from typing import Literal

Effect = Literal["fails", "wrong", "unknown", "slow", "none"]
EFFECTS: tuple[Effect, ...] = ("fails", "wrong", "unknown", "slow", "none")
"""The worst first."""
Result = Literal["right", "wrong", "fails", "unknown"]
Basis = Literal["measured", "emulated", "table"]
"""A verdict rests on a run of the real runtime, on a run of the emulator, or on the file and the tables."""
_RESULTS: dict[Effect, Result] = {"fails": "fails", "wrong": "wrong", "unknown": "unknown"}


def result_of(effects: Iterable[Effect]) -> Result:
    """A model that is only slow is right."""
    worst: Effect = min([*effects, EFFECTS[-1]], key=EFFECTS.index)
    return _RESULTS.get(worst, "right")


def worst_result(results: Iterable[Result]) -> Result:
    return result_of(result for result in results if result != "right")
