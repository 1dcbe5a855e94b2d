"""Sizes that the model leaves open. The file stores 1 for them, so a repair may pin only those that the user gave."""

import weakref
from dataclasses import replace

from reflite.inputs.feed import Feed
from reflite.kernels.shape import Shape
from reflite.model.graph import ABSENT, Model
from reflite.rewrites.change import Change
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_VARYING: dict[int, set[tuple[int, int]]] = {}
"""By the identity of a stream of samples, since finding them reads every file."""


def _varying_axes(feed: Feed) -> set[tuple[int, int]]:
    """Those on which the samples differ, each with its input's position in the stream."""
    if not (stream := feed.stream):
        return set()
    if id(stream) not in _VARYING:
        _VARYING[id(stream)] = {
            (position, axis)
            for number in range(1, len(stream.sources))
            for position, value in stream.read(number).items()
            for axis, size in enumerate(stream.first.get(position, value).shape)
            if value.shape[axis : axis + 1] != (size,)
        }
        weakref.finalize(stream, _VARYING.pop, id(stream))
    return _VARYING[id(stream)]


def _open_shapes(feed: Feed) -> list[Shape]:
    """Samples of several sizes settle none."""
    varying = _varying_axes(feed)
    return [
        Shape(None if (feed.links.get(position), axis) in varying else size for axis, size in enumerate(shape))
        for position, shape in enumerate(feed.open_shapes)
    ]


def open_inputs(feed: Feed) -> list[int]:
    """Their positions."""
    return [position for position, shape in enumerate(_open_shapes(feed)) if None in shape]


def with_the_batch_settled(feed: Feed) -> Feed:
    """A batch of 1 is a true size, unlike an image of one pixel."""
    batched = {at for at, shape in enumerate(feed.open_shapes) if len(shape) > 1 and None not in shape[1:]}
    return replace(feed, sized=feed.sized | batched)


def follows_an_open_size(feed: Feed, site: Site, change: Change) -> bool:
    """Whether a shape or a value that the change may have read is another at another size."""
    if not open_inputs(feed):
        return False
    if site.plan.number:
        return True
    if (key := follows_an_open_size) not in site.plan.derived:
        site.plan.derived[key] = Program(site.plan.model).plan(_open_shapes(feed)).specs
    opened, settled = site.plan.derived[key], site.plan.specs
    nodes = (site.graph.nodes[index] for index in change.replacements)
    tensors = {tensor for node in nodes for tensor in (*node.inputs, *node.outputs)} - {ABSENT}
    return any(opened[t].dims != settled[t].dims or opened[t].has_value != settled[t].has_value for t in tensors)


def reopened(model: Model, feed: Feed) -> Model:
    """With the open sizes that the user did not give, open again."""
    if not (positions := open_inputs(feed)):
        return model
    tensors = list(model.main.tensors)
    for position in positions:
        index = model.main.inputs[position]
        signature = feed.tensors[position].signature
        # If it was pinned to samples, only the axes on which they differ open again.
        if signature and position in feed.sized and not tensors[index].signature:
            signature = tuple(-1 if size is None else size for size in _open_shapes(feed)[position])
        tensors[index] = replace(tensors[index], signature=signature)
    return model.with_subgraph(0, replace(model.main, tensors=tuple(tensors)))
