"""Sizes that the model leaves open. The file stores 1 for them, so a repair may pin only those that the user gave."""

from dataclasses import replace

from reflite.inputs.feed import Feed
from reflite.model.graph import ABSENT, Model
from reflite.rewrites.change import Change
from reflite.runtime.program import Program
from reflite.runtime.site import Site


def open_inputs(feed: Feed) -> list[int]:
    """Their positions."""
    return [position for position, shape in enumerate(feed.open_shapes) if None in shape]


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
        site.plan.derived[key] = Program(site.plan.model).plan(feed.open_shapes).specs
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
        tensors[index] = replace(tensors[index], signature=feed.tensors[position].signature)
    return model.with_subgraph(0, replace(model.main, tensors=tuple(tensors)))
