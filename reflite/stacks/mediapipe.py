"""MediaPipe's vision Tasks, which load models with CompiledModel. bench/probe_mediapipe.py measures them.

Their wheel sends usage figures and has no switch for that, so reflite never starts it.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from reflite.assessment.case import Case
from reflite.backends.protocol import Backend
from reflite.inputs.images import normalization
from reflite.issues import rules
from reflite.issues.finding import Finding
from reflite.kernels.dtypes import FLOAT32, UINT8, type_name
from reflite.model.format.metadata import has_metadata, labels_in, stated_inputs, stated_outputs, with_normalization
from reflite.model.graph import Model, Tensor
from reflite.rewrites.change import Repair
from reflite.stacks.compiled_model import CompiledModel
from reflite.targets.stack import stack

_TYPES = (FLOAT32, UINT8)


@stack
class MediaPipe(CompiledModel):
    name = "mediapipe"
    label = "MediaPipe"
    messages = ()
    edge_types = _TYPES

    def table(self, case: Case) -> Iterator[Finding]:
        yield from super().table(case)
        if len(case.feed.tensors) != 1:
            cause = f"This one has {len(case.feed.tensors)} inputs. reflite has no table for the text and audio Tasks."
            yield _limit("MediaPipe's vision Tasks take a model with one input", cause, "Use LiteRT itself.")
            return
        yield from _image(case, case.feed.tensors[0], self.float_interface(case))
        yield from _outputs(case.model)

    def warnings(self, case: Case) -> Iterator[Finding]:
        return iter(())

    def missing(self) -> str | None:
        return "its wheel sends usage figures, so reflite never starts it"

    def runners(self, work: int = 0, variant: str | None = None) -> Sequence[Backend]:
        return ()


def _limit(title: str, cause: str, remedy: str, repair: Repair | None = None) -> Finding:
    return Finding(rules.TARGET_LIMIT, "error", title, cause, remedy, repair=repair)


def _image(case: Case, image: Tensor, float_interface: Repair | None) -> Iterator[Finding]:
    stated = stated_inputs(case.model).get(0)
    if len(image.shape) != 4 or image.shape[0] != 1 or image.shape[3] != 3:
        yield _limit(
            f"input {image.name!r} is no image that MediaPipe's vision Tasks take",
            f"It is {image.open_shape}, and they need 1 x height x width x 3. With 4 channels it loads, and "
            "then fails at the first picture.",
            "If its channels come first, `reflite fix --layout nhwc` moves them.",
        )
    elif image.dtype not in _TYPES:
        yield _limit(
            f"input {image.name!r} is {type_name(image.dtype)}, which MediaPipe does not take",
            "It needs uint8, or float32 with the pixels' range in the metadata.",
            "Convert the model with such an interface, or give `reflite fix` the range with --normalize.",
            float_interface if case.feed.normalize else None,
        )
    elif image.dtype == FLOAT32 and not (stated and stated.mean):
        yield Finding(
            rules.METADATA,
            "error",
            f"MediaPipe needs the range of input {image.name!r} in the metadata",
            "A float32 image needs NormalizationOptions, which say how pixels become its values.",
            "Give `reflite fix` that range with --normalize.",
            own_effect="fails",
            repair=_normalized(case),
            claims=tuple(case.log.of("metadata")),
        )


def _normalized(case: Case) -> Repair | None:
    """Metadata that is there already may hold labels and more, which a new one would lose."""
    if not case.feed.normalize or has_metadata(case.model):
        return None
    mean, deviation = normalization(case.feed.normalize)
    summary = f"state the range {case.feed.normalize} in the metadata"
    return Repair(summary, partial(with_normalization, mean=mean, deviation=deviation))


def _outputs(model: Model) -> Iterator[Finding]:
    """The file does not say which Task it is for. Several outputs are taken for a detector's."""
    outputs = [model.main.tensors[index] for index in model.main.outputs]
    if len(outputs) > 1 and not has_metadata(model):
        yield _limit(
            "MediaPipe's detectors need metadata, and the file has none",
            f"It has {len(outputs)} outputs, as a detector does. The metadata says which of them is which.",
            "Add it with MediaPipe's metadata writer for the Task.",
        )
    for position, stated in stated_outputs(model).items() if len(outputs) == 1 else ():
        labels, shape = labels_in(model, stated.labels), outputs[position].shape
        is_classifier = len([dim for dim in shape if dim > 1]) == 1
        if labels and is_classifier and not stated.labels_values and len(labels) != shape[-1]:
            yield _limit(
                f"the file has {len(labels):,} labels for {shape[-1]:,} classes",
                f"MediaPipe loads it, and fails at the first picture. The labels are in {stated.labels!r}.",
                "Write the metadata again, with one line for each class.",
            )
