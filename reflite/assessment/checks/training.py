"""Parts of a training graph that the export left in: dropout, and batch norm by the batch's own statistics."""

from collections.abc import Iterator

from reflite.assessment.case import Case, check
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text
from reflite.model.walk import upstream
from reflite.runtime.site import Site

_REMEDY = "Export it in inference mode: training=False in Keras, or model.eval() in PyTorch."
_PASSING = ("CAST", "RESHAPE", "QUANTIZE", "DEQUANTIZE")
_THRESHOLDS = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED")


@check
def dropout(case: Case) -> Iterator[Finding]:
    if sites := [site for site in case.valid_sites("RANDOM_UNIFORM") if _drops_values(site)]:
        yield Finding(
            rules.TRAINING_MODE,
            "warning",
            f"{sites[0]} drops values at random, as dropout does in training",
            f"So the same input gives another answer on each call.{other_nodes_text(sites)}",
            f"{_REMEDY} If the noise is meant, accept this finding.",
            **located(sites),
        )


def _readers(site: Site, *ops: str) -> Iterator[Site]:
    """Those of the given ops, past any that only convert the values."""
    for reader in site.consumers():
        if reader.op in ops:
            yield reader
        elif reader.op in _PASSING:
            yield from _readers(reader, *ops)


def _drops_values(draw: Site) -> bool:
    """A draw is held against a fixed rate, or added to it and rounded down. The result then masks a tensor."""
    masks = [site for site in _readers(draw, *_THRESHOLDS) if any(spec.constant for spec in site.inputs)]
    masks += [floor for add in _readers(draw, "ADD") for floor in _readers(add, "FLOOR")]
    return any(any(_readers(mask, "MUL", "SELECT", "SELECT_V2")) for mask in masks)


@check
def batch_statistics(case: Case) -> Iterator[Finding]:
    sites = [site for site in case.valid_sites("MEAN") if _spans_the_batch(site) and _has_variance(site)]
    if sites := [site for site in sites if _follows_a_layer(site)]:
        is_mixing = sites[0].input(0).shape[0] != 1
        yield Finding(
            rules.TRAINING_MODE,
            "warning",
            f"{sites[0]} normalizes by the batch's own statistics, as batch norm does in training",
            "It takes the mean and the variance over the batch axis too, and not the ones that were learned. An "
            f"instance norm leaves that axis out.{other_nodes_text(sites)}",
            _REMEDY,
            own_effect="wrong" if is_mixing else "none",  # on one item, it equals an instance norm, which may be meant
            **located(sites),
        )


def _spans_the_batch(mean: Site) -> bool:
    """It reduces the batch axis, and all others but that of the channels."""
    x, graph = mean.input(0), mean.graph
    if x.dims is None or x.rank < 2 or not mean.input(1).constant:
        return False
    axes = {axis % x.rank for axis in mean.input(1).value.ravel().tolist()}
    batches = {dims[0] for tensor in graph.inputs if (dims := mean.plan.specs[tensor].dims)}
    # PyTorch writes its layer, group and instance norms as a batch norm of one item, with channels first.
    if x.dims[0] == 1 and x.rank - 1 in axes:
        return False
    return 0 in axes and len(axes) == x.rank - 1 and x.dims[0] in batches


def _has_variance(mean: Site) -> bool:
    squares = [*_readers(mean, "SQUARED_DIFFERENCE")]
    squares += [square for centred in _readers(mean, "SUB") for square in _readers(centred, "MUL", "SQUARE", "POW")]
    return any(_spans_the_batch(second) for square in squares for second in _readers(square, "MEAN") if second.is_valid)


def _follows_a_layer(site: Site) -> bool:
    """Features are often normalized over time before the first layer, and time may be their first axis."""
    return any(site.graph.nodes[index].op in _LAYERS for index in upstream(site.graph, site.index))
