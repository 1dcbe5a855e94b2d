"""The fastest mix of schemes that passes the quality gate. Every candidate is run, and its weights stay integers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from reflite.assessment.quantized.gate import Gate, Measured
from reflite.assessment.quantized.meaning import with_ends_of
from reflite.assessment.quantized.recipe import recipe_for
from reflite.errors import UsageError
from reflite.issues.finding import counted, listed
from reflite.minimize import few_that_suffice
from reflite.model.format.read import load
from reflite.model.format.write import to_bytes
from reflite.model.graph import Model
from reflite.policy.quality import repair_bound
from reflite.rewrites.change import Baseline, Repair
from reflite.rewrites.schemes import Scheme, scheme_for, with_schemes
from reflite.runtime.program import Program
from reflite.runtime.site import Site

Schemes = Mapping[int, Scheme]
_MOST_TRIALS = 200
_STAGES, _FEW_NODES = 8, 24
_CLEARLY_FASTER, _NOISE_SECONDS = 0.75, 2e-3
"""Times vary, so a candidate that is less quantized must win by this factor and this much."""
_WORDS = {"int16": "with int16 activations", "dynamic": "in dynamic range", "float": "in float32"}


class _Mix(NamedTuple):
    """Some groups get the finer scheme, and the rest the coarser. None leaves a node as it is."""

    coarse: Scheme | None
    fine: Scheme


_MIXES = (_Mix(None, "dynamic"), _Mix(None, "float"), _Mix("dynamic", "float"), _Mix(None, "int16"))


@dataclass(frozen=True)
class _Candidate:
    schemes: Schemes
    measured: Measured


def searched_repair(gate: Gate, sites: Sequence[Site], effects: Mapping[int, float]) -> Repair:
    """The search takes many runs, so it waits until `fix` asks for it."""

    def first() -> Repair:
        search = _Search(gate, sites, effects)
        return search.next_repair(search.candidates())

    summary = "give the nodes that lose most a finer scheme"
    return Repair(summary, lambda model: first().apply(model), "requantizes", worked_out=first)


class _Search:
    def __init__(self, gate: Gate, sites: Sequence[Site], effects: Mapping[int, float]) -> None:
        self.gate, self.sites, self.effects = gate, sites, effects
        self.runner = gate.runner()
        self.plan = Program(gate.exposing(gate.model)).plan(gate.case.feed.shapes)
        self.probe = gate.worst_call
        """The sample on which a candidate is tried first."""
        self.needs_room = True
        self._trials: dict[tuple[frozenset[tuple[int, Scheme]], int | None], Measured | None] = {}

    def candidates(self) -> Iterator[_Candidate]:
        """The fastest first. A target may refuse it, so the mixes that could not have been faster follow."""
        with self.runner:
            if not self._passes(self._all("float")):
                self.needs_room = False  # the weights' own rounding takes that room
            found, pending = list[_Candidate](), []
            for mix in sorted(_MIXES, key=self._least_seconds):
                if found and _is_clearly_faster(min(each.measured.seconds for each in found), self._least_seconds(mix)):
                    pending.append(mix)
                else:
                    found += self._best_of(mix)
        while found:
            best = found[0]
            for other in found:
                best = other if _is_clearly_faster(other.measured.seconds, best.measured.seconds) else best
            found.remove(best)
            yield best
        for mix in pending:
            with self.runner:
                found = self._best_of(mix)
            yield from found

    def _all(self, scheme: Scheme | None) -> dict[int, Scheme]:
        return {site.index: scheme for site in self.sites} if scheme else {}

    def _least_seconds(self, mix: _Mix) -> float:
        """No mix is faster than the faster of its two schemes. Times below the noise count as equal."""
        ends = (self._trial(self._all(scheme), self.probe) for scheme in mix)
        return max(min(each.seconds if each else math.inf for each in ends), _NOISE_SECONDS)

    def _best_of(self, mix: _Mix) -> list[_Candidate]:
        """One candidate for each way of grouping the nodes, or none if even all of them together are not enough."""
        if not self._passes(self._all(mix.fine)):
            return []
        chosen = [self._fewest(mix, groups) for groups in self._groupings()]
        return [_Candidate(each, measured) for each in chosen if (measured := self._trial(each, None))]

    def _groupings(self) -> Iterator[list[list[int]]]:
        """Single nodes in a small model. Else its stages, and its kinds of op."""
        if len(self.sites) <= _FEW_NODES:
            yield [[site.index] for site in sorted(self.sites, key=lambda site: -self.effects.get(site.index, 0))]
            return
        yield [stage.tolist() for stage in np.array_split([site.index for site in self.sites], _STAGES)]
        by_op = groupby(sorted(self.sites, key=lambda site: site.op), lambda site: site.op)
        yield [[site.index for site in alike] for _, alike in by_op]

    def _fewest(self, mix: _Mix, groups: list[list[int]]) -> Schemes:
        def schemes(chosen: Sequence[int]) -> Schemes:
            return self._all(mix.coarse) | {index: mix.fine for number in chosen for index in groups[number]}

        def loss_without(number: int) -> float:
            trial = self._trial(schemes([other for other in numbers if other != number]), self.probe)
            return trial.quality.worst.error if trial else math.inf

        def suffices(chosen: Sequence[int]) -> bool:
            return not self.gave_up and self._passes(schemes(chosen))

        if mix.coarse and self._passes(schemes([])):
            return schemes([])
        numbers = list(range(len(groups)))
        is_ranked = len(self.sites) <= _FEW_NODES or self.gave_up
        ranked = numbers if is_ranked else sorted(numbers, key=lambda number: -loss_without(number))
        return schemes(few_that_suffice(ranked, suffices))

    @property
    def gave_up(self) -> bool:
        return len(self._trials) >= _MOST_TRIALS

    def _passes(self, schemes: Schemes) -> bool:
        """Most candidates fail on the sample that the last one failed on, which saves running the others."""
        first = self._trial(schemes, self.probe)
        if first is None or (self.needs_room and not self._is_enough(first)):
            return False
        if (whole := self._trial(schemes, None)) is None:
            return False
        if self._is_enough(whole):
            return True
        self.probe = whole.quality.samples.index(whole.quality.worst)
        return False

    def _is_enough(self, trial: Measured) -> bool:
        if not self.needs_room:
            return trial.quality.is_kept
        return trial.quality.has_room(counts_weights=self.gate.case.float_model is not None)

    def _trial(self, schemes: Schemes, only: int | None) -> Measured | None:
        """None if the runtime does not run it."""
        only = self.probe if len(self.gate.calls) == 1 else only
        if (key := (frozenset(schemes.items()), only)) not in self._trials:
            try:
                self._trials[key] = self.gate.measured(_as_file(with_schemes(self.plan, schemes)), self.runner, only)
            except UsageError:
                self._trials[key] = None
        return self._trials[key]

    def next_repair(self, candidates: Iterator[_Candidate]) -> Repair:
        if (candidate := next(candidates, None)) is None:
            raise UsageError(self._why_none())
        gate = self.gate
        repair = Repair(
            self._summary(candidate.schemes),
            lambda model: with_schemes(gate.case.plan, candidate.schemes),
            "requantizes",
            baseline=Baseline(lambda model: with_ends_of(model, gate.twin), gate.baseline),
            tolerance=repair_bound(gate.case.policy.tolerance),
            advice=self._gains(candidate.measured),
            recipe=tuple(recipe_for(self.sites, candidate.schemes)),
        )
        return replace(repair, otherwise=replace(repair, worked_out=lambda: self.next_repair(candidates)))

    def _why_none(self) -> str:
        with self.runner:
            best = self._trial(self._all("float"), None)
        if best is None or best.quality.is_kept:
            return "the search gave up: no mix of float, int16 and dynamic range both runs and meets the bound"
        return (
            f"the search gave up: with every activation in float, it is still out of bound ({best.quality}). "
            "The rest is lost in the stored weights or the model's own inputs and outputs, so give those more bits"
        )

    def _summary(self, schemes: Schemes) -> str:
        if len(kinds := set(schemes.values())) == 1 and len(schemes) == len(self.sites):
            return f"run the whole model {_WORDS[kinds.pop()]}, with its weights unchanged"
        parts = []
        for scheme, words in _WORDS.items():
            sites = [s for s in self.sites if s.index in schemes and scheme_for(s, schemes[s.index]) == scheme]
            if sites:
                named = listed([site.index for site in sites])
                parts.append(f"{counted(len(sites), 'node')} {words} ({named})")
        return f"run {' and '.join(parts)}, with the weights unchanged"

    def _gains(self, after: Measured) -> str:
        with self.runner:
            before = self._trial({}, self.gate.worst_call)
        text = f"Now: {after.quality}."
        if before and max(before.seconds, after.seconds) > _NOISE_SECONDS:
            text += (
                f" One run took {1000 * before.seconds:.0f} ms on this CPU, and takes {1000 * after.seconds:.0f} ms."
            )
        if self.gave_up:
            text += f" The search gave up after {_MOST_TRIALS} trials, so a faster file may exist."
        return text


def _is_clearly_faster(seconds: float, than: float) -> bool:
    return seconds < _CLEARLY_FASTER * than and than - seconds > _NOISE_SECONDS


def _as_file(model: Model) -> Model:
    """It is written once, and not for every sample."""
    return load(to_bytes(model))
