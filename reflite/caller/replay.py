"""`explain --got`: replaying an app's possible mistakes, to find those that give the numbers that it got."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reflite.backends.runners import missing_runtime, real_runners
from reflite.backends.stored import as_real
from reflite.caller.got import Got
from reflite.caller.sending import Sender
from reflite.compare.relations import Relation, applied, in_words, misreadings, output_relation, relations
from reflite.deadline import check_time
from reflite.errors import UsageError, counted
from reflite.inputs.feed import Feed
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, not_run
from reflite.kernels.dtypes import Array
from reflite.measure.origins import last_quantization, maker_of
from reflite.measure.outputs import FEWEST_VALUES
from reflite.policy.outputs import Policy, percent
from reflite.policy.replays import ReplayBounds, is_clearly_nearer, replay_bounds
from reflite.policy.roundings import rounded_tensors
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.targets.target import Target

_FILTERS_FOR_ALL = 2
"""The smoothest and the roughest. The others lie between them, and are tried only on the nearest ways."""
_USUAL_FILTERS = 6
"""Each further one costs a run, and is one more chance to agree by accident."""
_NEAREST = 6
_MOST_RIVALS = 3
_DIGITS_FOR_FEW = 4
_PRINT_MORE = "Print more of the output, with all its digits."
_FEWEST_FOR_AN_OUTPUT_RELATION = 4
_FEWEST_FOR_A_NEAR_FIT = 3
"""Of hundreds of ways, one comes near any single number. Two probabilities are one number."""


class _Fit(NamedTuple):
    error: float
    """As a share of the scale of the numbers."""
    relation: Relation
    resize: str
    output: int
    values: Array


def replayed(feed: Feed, got: Got, policy: Policy) -> Finding:
    """What the app did to the inputs of `feed`, if that can be told from its numbers."""
    if feed.is_random or feed.stream:
        raise UsageError("--got needs what the app was given: name each input of that one call with --input.")
    try:
        return _Search(feed, got, policy).finding()
    except NodeError as error:
        return not_run(f"the app's numbers, since {error}", "Repair that first.")


class _Search:
    def __init__(self, feed: Feed, got: Got, policy: Policy) -> None:
        self.feed, self.got, self.sender = feed, got, Sender(feed)
        self.program = Program(feed.model)
        self.plan, self.graph = self.program.plan(feed.shapes), feed.model.main
        self.right = self._run(feed.arrays())
        self.outputs = self._outputs_meant()
        rounded = rounded_tensors(feed.model, 0)
        self.is_rounded = any(self.graph.outputs[position] in rounded for position in self.outputs)
        self.bounds: ReplayBounds = replay_bounds(policy, rounded=self.is_rounded)
        self.tried: dict[Relation, dict[str, _Fit]] = {}
        self._senders: dict[bytes, Relation] = {}
        """For each set of inputs, the first way that gave it. A pair that gives it again adds nothing."""

    def finding(self) -> Finding:
        filters = self.sender.filters
        plain = self._fit((), filters)
        if not self.got.values.any() and np.abs(plain.values).max(initial=0) <= self.got.slack:
            return not_run("the app's zeros, since the model's own values there also print as 0", _PRINT_MORE)
        if plain.error <= self.bounds.right:
            return self._as_right(plain)
        relations(self.sender.families, self._ends_the_search)
        for fit in self._ranking()[:_NEAREST]:
            self._fit(fit.relation, filters[:_USUAL_FILTERS] if self._may_agree_by_chance else filters)
        if self.is_rounded and self._ranking()[0].error > self.bounds.final:
            self._on_the_real_runtime()
        best, *others = self._ranking()
        if not self.got.values.any():
            return self._as_unfilled(best)
        if best.error > self.bounds.exact and (misread := self._misread()):
            return misread
        rivals = [fit for fit in others if not is_clearly_nearer(max(best.error, self.bounds.least), fit.error)]
        if plain.error <= self._reach(plain) and not is_clearly_nearer(best.error, plain.error):
            return self._as_right(plain)
        has_all_digits = best.error <= self.bounds.final and self.got.count_with_digits(_DIGITS_FOR_FEW)
        if self._are_few and not self.is_rounded and not has_all_digits:
            return self._as_unexplained(plain)
        if best.error <= self.bounds.exact or (best.error <= self._reach(best) and not rivals):
            fits = sorted([best, *rivals], key=lambda fit: len(fit.relation))
            shortest = [fit for fit in fits if len(fit.relation) == len(fits[0].relation)]
            # Bytes of another type or order often read as tiny floats, so all of those act like an empty input.
            empty = [fit for fit in shortest if [mistake.name for mistake in fit.relation] == ["empty"]]
            if empty or len(shortest) <= _MOST_RIVALS:
                return self._as_mistakes(
                    [*empty, *(fit for fit in shortest if all(fit is not e for e in empty))], len(fits) - len(shortest)
                )
            return self._as_undecided(shortest)
        if best.error <= self.bounds.right:
            return self._as_undecided([best, *rivals])
        return self._as_unexplained(plain)

    def _on_the_real_runtime(self) -> None:
        """XNNPACK rounds otherwise than the reference kernels, which blurs the nearest ways by some steps."""
        if missing_runtime(Target()):
            return
        runner = real_runners(Target(), 0)[0]
        fits = (fit for by_filter in self.tried.values() for fit in by_filter.values())
        for fit in sorted(fits, key=lambda fit: fit.error)[: 2 * _NEAREST]:
            check_time()
            run = runner.run(self.feed.model, self.sender.sent(fit.relation, fit.resize))
            if (value := run.tensors.get(self.graph.outputs[fit.output])) is not None:
                real = self._compared(value, fit.output, fit.relation, fit.resize)
                self.tried[fit.relation][fit.resize] = min(fit, real, key=lambda each: each.error)

    @property
    def _may_agree_by_chance(self) -> bool:
        return self._are_few or (self.is_rounded and self.got.values.size < FEWEST_VALUES)

    @property
    def _are_few(self) -> bool:
        fewest = FEWEST_VALUES if self.got.may_be_the_largest else _FEWEST_FOR_A_NEAR_FIT
        return self.got.count_with_digits(1) < fewest

    @property
    def _are_saturated(self) -> bool:
        """Such as a score of 1 among zeros, which many inputs give."""
        counts = np.unique(self.got.values, return_counts=True)[1]
        return bool(counts.max() > 1 and counts.sum() - counts.max() < _FEWEST_FOR_A_NEAR_FIT)

    def _outputs_meant(self) -> list[int]:
        """Those with just that many values, or else all that have more."""
        needed = int(self.got.places.max()) + 1
        sizes = {n: value.size for n, value in enumerate(self.right) if value.dtype.kind in "biuf"}
        if not (larger := [position for position, size in sizes.items() if size >= needed]):
            raise UsageError(
                f"The app got {counted(needed, 'number')}, and no output has over {max(sizes.values(), default=0):,}"
                ". Give those of one output, and nothing else."
            )
        return sorted(larger, key=lambda position: sizes[position] != needed)

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        check_time()
        self.program.state.clear()
        with np.errstate(all="ignore"):
            return self.program.run(inputs)

    def _ends_the_search(self, relation: Relation) -> bool:
        filters = self.sender.filters[: _USUAL_FILTERS if len(relation) == 1 else _FILTERS_FOR_ALL]
        return self._fit(relation, filters).error <= self.bounds.final and not self._may_agree_by_chance

    def _fit(self, relation: Relation, filters: Sequence[str]) -> _Fit:
        """The nearest that this way comes, by any of the filters."""
        fits = self.tried.setdefault(relation, {})
        for resize in (each for each in filters if each not in fits):
            inputs = self.sender.sent(relation, resize)
            digest = hashlib.sha256(b"".join(value.tobytes() for value in inputs)).digest()
            first = self._senders.setdefault(digest, relation)
            if first == relation or len(first) == len(relation) == 1:
                try:
                    outputs = self._run(inputs)
                except NodeError:  # the app got numbers, so it did not send these
                    continue
                readings = (self._compared(outputs[n], n, relation, resize) for n in self.outputs)
                fits[resize] = min(readings, key=lambda fit: fit.error)
        return min(fits.values(), key=lambda fit: fit.error, default=_Fit(math.inf, relation, "", 0, np.empty(0)))

    def _ranking(self) -> list[_Fit]:
        return sorted((self._fit(relation, ()) for relation, fits in self.tried.items() if fits), key=lambda f: f.error)

    def _compared(self, value: Array, position: int, relation: Relation = (), resize: str = "") -> _Fit:
        """The app may print a quantized output as it is stored, or in real numbers."""
        index, got = self.graph.outputs[position], self.got
        if value.size <= got.places.max():
            return _Fit(math.inf, relation, resize, position, np.empty(0))
        quant = last_quantization(self.plan, index)
        step = float(quant.scales.max()) if quant and quant.scales.size else 0.0
        forms = [(as_real(value, self.graph, index), step)]
        if step and value.dtype.kind in "iu" and np.array_equal(got.values, np.round(got.values)):
            forms.append((value, 1.0))
        if got.may_be_the_largest and got.values.size < value.size:
            forms += [(np.sort(form, axis=None)[::-1], unit) for form, unit in forms]
        fits = []
        for form, unit in forms:
            values = form.ravel()[got.places].astype(float)
            fits.append(_Fit(_error(got, values, 255 * unit), relation, resize, position, values))
        return min(fits, key=lambda fit: fit.error)

    def _reach(self, fit: _Fit) -> float:
        """How far off the true way may be, if the app computes in float16 or has a resize filter of its own."""
        return self.bounds.near(self._spread(fit))

    def _spread(self, fit: _Fit) -> float:
        """What the known filters do to the numbers."""
        by_filter = [each.values for each in self.tried[fit.relation].values() if each.output == fit.output]
        with np.errstate(all="ignore"):
            spread = np.ptp(by_filter, axis=0).max() / np.abs(by_filter).max()
        return float(np.nan_to_num(spread))

    def _misread(self) -> Finding | None:
        """The inputs are right, and the app does something to the output."""
        if self.got.values.size < _FEWEST_FOR_AN_OUTPUT_RELATION:
            return None
        for position in self.outputs:
            value, index = self.right[position], self.graph.outputs[position]

            def fits(relation: Relation, value: Array = value) -> bool:
                read = applied(relation, value).ravel()
                is_long_enough = read.size > self.got.places.max()
                return is_long_enough and _error(self.got, read[self.got.places].astype(float), 0) <= self.bounds.exact

            found = next(iter(relations([misreadings(value.dtype, value.shape)], fits, most=1)), None)
            if not found and value.size == self.got.values.size and not self.is_rounded:
                real = as_real(value, self.graph, index).astype(float)
                found = output_relation(real, self.got.values, self.bounds.exact, value.shape)
            if found:
                return self._as_misread(found, position)
        return None

    def _as_misread(self, relation: Relation, position: int) -> Finding:
        maker, name = maker_of(self.plan, self.graph.outputs[position]), relation[0].name.partition(":")[0]
        cause = f"{self._numbers()} output {position} {in_words(relation)}."
        if relation[0].remedy:
            remedy = relation[0].remedy
        elif maker and (maker.op, name) in (("SOFTMAX", "softmax"), ("LOGISTIC", "sigmoid"), ("SOFTMAX", "sigmoid")):
            remedy = f"Leave that step out: {maker} has made probabilities already."
        else:
            title = "the app feeds the model rightly, and changes its output"
            return Finding(rules.CALLER, "note", title, cause, "Check that it is meant to.", evidence="replayed")
        title, names = "the app feeds the model rightly, and misreads its output", tuple(t.name for t in relation)
        return Finding(rules.CALLER, "error", title, cause, remedy, evidence="replayed", mistakes=names)

    def _numbers(self) -> str:
        count = self.got.values.size
        subject = "The app's number is" if count == 1 else f"The app's {count:,} numbers are"
        return f"{self.got.remark} {subject}".strip()

    def _match(self, fit: _Fit) -> str:
        output = f" in output {fit.output}" if len(self.right) > 1 else ""
        within = f", to within {percent(fit.error)}" if fit.error > self.bounds.exact else ""
        return f"{self._numbers()} what the model gives{output}{within}"

    def _way(self, relation: Relation) -> str:
        def words(position: int | None, text: str) -> str:
            return text if position is None or len(self.feed.shapes) == 1 else f"input {position} {text}"

        return ", and ".join(words(self.sender.input_of(mistake), mistake.words) for mistake in relation)

    def _as_right(self, fit: _Fit) -> Finding:
        resized = f", with the photo resized {fit.resize}" if fit.resize != self.sender.filters[0] else ""
        remedy = "If the answer is still wrong, check the labels, and the range that the model was trained on."
        title, cause = "the app feeds and reads the model rightly", f"{self._match(fit)}{resized}."
        if self._are_few or self._are_saturated or fit.error > self.bounds.right:
            cause += " A mistake that moves them so little cannot be ruled out."
        return Finding(rules.CALLER, "note", title, cause, remedy, evidence="replayed")

    def _as_mistakes(self, fits: Sequence[_Fit], pairs: int) -> Finding:
        best, *rivals = fits
        proof = f"No other of the {len(self._ranking()):,} ways that were tried comes as near."
        if rivals:
            ways = "; or ".join(self._way(fit.relation) for fit in rivals[: 2 * _MOST_RIVALS])
            proof = f"It gives the same {ways}. These numbers cannot tell which it is."
        elif pairs:
            proof = f"No other single mistake fits, but {counted(pairs, 'pair')} of them can give these numbers too."
        if self._may_agree_by_chance or self._are_saturated:
            proof += " So few different numbers can also agree by chance: try a second input."
        return Finding(
            rules.CALLER,
            "error",
            "the app sends the model other values than you mean",
            f"{self._match(best)} for this input {self._way(best.relation)}.",
            " ".join(mistake.remedy for mistake in best.relation),
            proof,
            evidence="replayed",
            mistakes=tuple(mistake.name for mistake in best.relation),
        )

    def _as_unfilled(self, best: _Fit) -> Finding:
        size = self.right[self.outputs[0]].nbytes
        cause = "Most often a copy or the invoke fails, or is never made."
        if best.error <= self.bounds.exact:
            cause += f" But the model also gives zeros there for this input {self._way(best.relation)}."
        return Finding(
            rules.CALLER,
            "error",
            "the app gets only zeros, as from a buffer that nothing has filled",
            cause,
            f"Check the status of every call. A copy takes a size in bytes, not in values: the output has {size:,}.",
            evidence="replayed",
            mistakes=("output:empty",),
        )

    def _as_undecided(self, fits: Sequence[_Fit]) -> Finding:
        ways = listed(["+".join(mistake.name for mistake in fit.relation) for fit in fits])
        return Finding(
            rules.CALLER,
            "error",
            "the app's numbers are not the model's, and several mistakes fit them",
            f"{self._numbers()} near what {len(fits)} different mistakes give: {ways}.",
            "Print more numbers with more digits, or try an input on which the model is less sure.",
            evidence="replayed",
        )

    def _as_unexplained(self, plain: _Fit) -> Finding:
        nearest = self._ranking()[0]
        hint = ""
        if self._are_few and not self.is_rounded:
            hint = f" So few numbers name a mistake only if it gives {_DIGITS_FOR_FEW} digits of them. {_PRINT_MORE}"
        elif nearest.relation and is_clearly_nearer(nearest.error, plain.error):
            hint = f" The nearest is off by {percent(nearest.error)}: this input {self._way(nearest.relation)}."
        if (self._are_few or not hint) and plain.error <= self._spread(plain) / 2:
            remedy = "Resize the photo as the app does, and give that with --input."
            return not_run("the app's numbers, since another resize filter alone can move them that far", remedy)
        first, read = (", ".join(f"{value:.4g}" for value in each[:4]) for each in (plain.values, self.got.values))
        return Finding(
            rules.CALLER,
            "error",
            "the app's numbers are not the model's, and no known mistake gives them",
            f"{self._numbers()} not what the model gives for this input: {read} against its {first}. "
            f"None of the {len(self._ranking()):,} ways that were tried reproduces them.{hint}",
            "Check that the app has this very input and model file, and does not crop or pad. If it uses a GPU, add "
            "--delegate. To be sure, save the bytes that it passes, and give those with --input.",
            evidence="replayed",
        )


def _error(got: Got, values: Array, least_scale: float) -> float:
    finite = np.isfinite(values)
    if not np.array_equal(finite, np.isfinite(got.values)):
        return math.inf
    ours, theirs = values[finite], got.values[finite]
    distance = max(float(np.abs(ours - theirs).max(initial=0)) - got.slack, 0)
    scale = max(float(np.abs(theirs).max(initial=0)), least_scale)
    if not scale:
        return math.inf if distance else 0.0
    return distance / scale
