"""The quality gate: whether a quantized model is still the model that it was made from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from reflite.kernels.dtypes import Array
from reflite.measure.origins import are_logits, joined_parts, last_quantization, maker_of
from reflite.measure.outputs import FEWEST_VALUES
from reflite.measure.quality import Loss, error_of_finds, loss_of
from reflite.policy import bounds
from reflite.policy.outputs import Policy, Reading, percent
from reflite.runtime.plan import Plan


@dataclass(frozen=True)
class SampleLoss:
    name: str
    losses: Mapping[int, Loss]
    """By tensor."""
    deviation: float = 0.0
    """By the measure that `--tolerance` bounds. It is taken only if there is one."""

    @property
    def error(self) -> float:
        """One figure to rank by. Centred logits and finds count by their wider bounds."""
        return max([self.deviation, *map(_weighted, self.losses.values())])

    @property
    def cosine(self) -> float:
        return min((loss.cosine for loss in self.losses.values()), default=1.0)


def _weighted(loss: Loss) -> float:
    others = max(loss.centred / bounds.CENTRED_LOSS, loss.missed / bounds.MISSED_FINDS)
    return max(loss.error, bounds.QUANTIZATION_LOSS * others)


def sample_loss(
    name: str, plan: Plan, got: Mapping[int, Array], wanted: Mapping[int, Array], policy: Policy
) -> SampleLoss:
    """Both sides are in real numbers. `plan` is the quantized model's."""
    losses = {tensor: _loss(plan, tensor, got[tensor], wanted[tensor]) for tensor in wanted}
    if policy.tolerance is None:
        return SampleLoss(name, losses)
    errors = policy.judge(plan, got, wanted, Reading(counts_steps=False))
    return SampleLoss(name, losses, max((each.error for each in errors), default=0.0))


def _loss(plan: Plan, tensor: int, got: Array, wanted: Array) -> Loss:
    maker, quant = maker_of(plan, tensor), last_quantization(plan, tensor)
    if maker and maker.op in ("SOFTMAX", "LOGISTIC") and wanted.ndim and wanted.size:
        # Probabilities are read on a scale of 1, however small they all are.
        least = 1 / math.sqrt(wanted.shape[-1])
        loss = loss_of(got, wanted, scores=maker.op == "SOFTMAX", least_rms=least)
        return replace(loss, missed=error_of_finds(got, wanted, has_background=maker.op == "SOFTMAX"))
    is_few, logits = wanted.size < FEWEST_VALUES, are_logits(plan, tensor)
    if quant and quant.scales.size:
        steps = bounds.OUTPUT_STEPS if is_few else 1
        least = steps * float(quant.scales.max()) / bounds.QUANTIZATION_LOSS
    else:
        least = 1.0 if is_few and logits else 0.0
    # A linear layer also makes images, whose channels are no choices.
    loss = loss_of(got, wanted, scores=logits and wanted.ndim < 4, least_rms=least)
    return replace(loss, missed=_missed_in_parts(plan, tensor, got, wanted))


def _missed_in_parts(plan: Plan, tensor: int, got: Array, wanted: Array) -> float:
    """A detector joins its scores with boxes, which would hide their loss. A part within 0 and 1 may be such scores."""
    parts = joined_parts(plan, tensor)
    if parts is None or not parts.size or not parts.shape == got.shape == wanted.shape:
        return 0.0
    pieces = ((got[parts == part], wanted[parts == part]) for part in range(int(parts.max()) + 1))
    scores = (pair for pair in pieces if ((pair[1] >= 0) & (pair[1] <= 1)).all())
    return max((error_of_finds(*pair, has_background=False) for pair in scores), default=0.0)


@dataclass(frozen=True)
class Quality:
    """Of one model on all samples."""

    samples: Sequence[SampleLoss]
    tolerance: float | None = None

    @property
    def worst(self) -> SampleLoss:
        return max(self.samples, key=lambda sample: sample.error)

    @property
    def is_kept(self) -> bool:
        if self.tolerance is not None:
            return all(sample.deviation <= self.tolerance for sample in self.samples)
        by_tensor = ([sample.losses[tensor] for sample in self.samples] for tensor in self.samples[0].losses)
        return not any(map(_is_ruined, by_tensor))

    def has_room(self, *, counts_weights: bool) -> bool:
        """A repair must also hold on inputs that it has not seen, so each sample is held to a tighter bound.

        Without the float model, the weights' own rounding is not seen either, and gets half of that bound.
        """
        bound = bounds.DAMAGE if counts_weights else bounds.DAMAGE / 2
        return self.is_kept and (self.tolerance is not None or self.worst.error <= bound)

    def __str__(self) -> str:
        losses = [loss for sample in self.samples for loss in sample.losses.values()]
        parts = [f"cosine {fmean(sample.cosine for sample in self.samples):.4f}"]
        if len(self.samples) > 1:
            lowest = min(self.samples, key=lambda sample: sample.cosine)
            parts[0] += f" (worst {lowest.cosine:.4f}, on {lowest.name})"
        if rows := sum(loss.rows for loss in losses):
            parts.append(f"{rows - sum(loss.changed for loss in losses):,} of {rows:,} top choices kept")
        if (missed := max((loss.missed for loss in losses), default=0.0)) > bounds.MISSED_FINDS:
            parts.append(f"up to {percent(missed)} off where it finds something")
        if self.tolerance is not None:
            parts.append(f"up to {percent(max(sample.deviation for sample in self.samples))} off")
        return ", ".join(parts)


def _is_ruined(losses: Sequence[Loss]) -> bool:
    """One output over all samples. A root mean square weighs the bad ones, without hanging on a single near tie."""
    error = math.sqrt(fmean(loss.error**2 for loss in losses))
    centred = math.sqrt(fmean(loss.centred**2 for loss in losses))
    # A usable model's worst sample is about half as bad again as its usual one, and a lone sample may be that one.
    doubt = 1 + 0.5 / len(losses)
    if error > doubt * bounds.QUANTIZATION_LOSS or centred > doubt * bounds.CENTRED_LOSS:
        return True
    if math.sqrt(fmean(loss.missed**2 for loss in losses)) > doubt * bounds.MISSED_FINDS:
        return True
    rows, share = sum(loss.rows for loss in losses), bounds.CHANGED_CHOICES
    by_chance = share * rows + 2 * math.sqrt(rows * share * (1 - share))
    # While the scores themselves are close, only near ties can turn.
    return centred > bounds.DAMAGE and sum(loss.changed for loss in losses) > max(by_chance, FEWEST_VALUES)


def is_rounding_noise(snr_db: float | None) -> bool:
    """One node's own error, against the float model, is no more than quantization costs a sound one."""
    return snr_db is not None and snr_db > -20 * math.log10(bounds.DAMAGE)


def repair_bound(tolerance: float | None) -> float:
    """For the largest difference of a repaired output, as a share of the peak."""
    return bounds.CENTRED_LOSS if tolerance is None else tolerance
