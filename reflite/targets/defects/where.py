"""Which targets have a defect."""

from collections.abc import Sequence
from typing import Any

from reflite.targets.release_names import release_named
from reflite.targets.releases import CURRENT, RELEASES, Release


class Where:
    """A test of a `Target`, with the words for the targets that pass it."""

    who = "Some runtimes"
    remedy = "Avoid this form in the source model. `reflite diff` shows what it does to your inputs."
    family = "Other runtimes"
    """Its heading in the manual."""
    is_cpu = True
    newest: Release | None = None
    """The last release that has it, if a later one is free of it."""

    def __call__(self, target: Any) -> bool:
        raise NotImplementedError

    @property
    def who_in_a_sentence(self) -> str:
        """Only a name keeps its capital."""
        return self.who if self.who.startswith("TFLite") else self.who[:1].lower() + self.who[1:]

    def is_possible(self, target: Any) -> bool:
        """Whether an app may have it all the same, through a choice that the user has not stated."""
        return False


class Releases(Where):
    """The releases from `since` up to `until`, except those in `spared`."""

    family = "Old releases"

    def __init__(self, until: str, spared: Sequence[str] = (), since: str | None = None) -> None:
        self.first = release_named(since) if since else RELEASES[0]
        self.last = self.newest = release_named(until)
        self.spared = tuple(map(release_named, spared))
        self.who = f"Runtimes from {self.first} to {self.last}" if since else f"Runtimes up to {self.last}"
        self.who += f" (except {', '.join(map(str, self.spared))})" if spared else ""
        if self.last < CURRENT:
            self.remedy = f"Ship {RELEASES[self.last.age + 1]} or later."

    def __call__(self, target: Any) -> bool:
        release = target.release or CURRENT
        return not target.micro and self.first <= release <= self.last and release not in self.spared

    def is_possible(self, target: Any) -> bool:
        return not (target.micro or target.stack) and target.release is None


class KernelSets(Where):
    """The named kernel sets of the current release, or all three. `xnnpack` is what an app runs by default.

    With `micro`, TFLite Micro too, which shares much of the reference kernels' code. With `older`, every earlier
    release too. With `only_on`, other processors are free of it.
    """

    def __init__(self, *names: str, micro: bool = False, older: bool = False, only_on: str | None = None) -> None:
        self.micro, self.older = micro, older
        self.only_on = only_on
        self.names = names or ("reference", "builtin", "xnnpack")
        self.family = f"Current kernels: {', '.join(self.names)}"
        self.who = f"The {' and '.join(names or ['official'])} kernels of {CURRENT}" + (
            " and those of Micro" if micro else ""
        )

    def __call__(self, target: Any) -> bool:
        if target.is_compiled or self.only_on not in (None, target.processor):
            return False
        is_meant = self.older or not target.is_old
        return self.micro if target.micro else target.kernels in self.names and is_meant

    def is_possible(self, target: Any) -> bool:
        return not (target.micro or target.is_compiled) and self.only_on in (None, target.processor)


class Stacks(Where):
    """The stack of this name."""

    def __init__(self, name: str, who: str = "") -> None:
        self.name = name
        self.who = who or name
        self.family = f"The target {name}"

    @property
    def who_in_a_sentence(self) -> str:
        return self.who

    def __call__(self, target: Any) -> bool:
        return target.stack is not None and target.stack.name == self.name


class Delegates(Where):
    """The named GPU delegates, or both. A `backend` or `device` means only that one, or a target that names none.

    With `precisions`, only in those. With `uncapped`, not where `infinite_float_capping` is on.
    """

    is_cpu = False

    def __init__(
        self,
        *names: str,
        backend: str | None = None,
        device: str | None = None,
        precisions: Sequence[str] = (),
        uncapped: bool = False,
    ) -> None:
        self.names, self.backend, self.device = names or ("gpu", "litert-gpu"), backend, device
        self.precisions, self.uncapped = precisions, uncapped
        self.who = " and ".join(self.names) + (f" on {backend}" if backend else "")
        self.family = f"GPU: {self.who}"

    def __call__(self, target: Any) -> bool:
        chosen = ((self.backend, target.backend), (self.device, target.device))
        return (
            target.delegate in self.names
            and all(own is None or given in (None, own) for own, given in chosen)
            and (not self.precisions or any(each in self.precisions for each in target.precisions))
            and not (self.uncapped and target.infinite_float_capping)
        )


class Micro(Where):
    """TFLite Micro."""

    who = family = "TFLite Micro"
    remedy = "Avoid this form in the source model. Micro is made for float32 and int8, with every dimension fixed."

    def __call__(self, target: Any) -> bool:
        return bool(target.micro)
