"""What an assessment may spend. Whatever that leaves undone makes the result unknown."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Budget:
    runs: bool = True
    """Without any, it has only the file and the tables."""
    real_runtimes: bool = True
    """It may start those that are installed."""


STATIC = Budget(runs=False, real_runtimes=False)
