"""Positions on an axis that is too long for float16, held as a block and a place in that block.

Only int32 holds the whole position. A target that has no such arithmetic leaves those few nodes to the CPU.
"""

import math

import numpy as np

from reflite.kernels.dtypes import FLOAT32, INT32
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import as_output, reshaped, taken, tiled, transposed
from reflite.rewrites.change import FINITE, Outcome
from reflite.rewrites.indexing import one_hot, one_hot_change
from reflite.rewrites.integers import cast
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranges import WHOLE_IN_FLOAT16
from reflite.rewrites.ranking import arg_max, ranked_axis, scores
from reflite.runtime.site import Site


def _blocks(size: int) -> tuple[int, int]:
    """How many there are, and their length. The last may reach past the end."""
    count = math.ceil(size / WHOLE_IN_FLOAT16)
    return count, math.ceil(size / count)


def _arg_max(b: Editor, x: Ref) -> Ref:
    """Along the last of four axes, which it keeps. As a float."""
    return cast(b, reshaped(b, arg_max(b, x, 3), [*x.shape.static[:3], 1]), FLOAT32)


@rule("ARG_MAX", "ARG_MIN")
def arg_max_in_blocks(site: Site) -> Outcome:
    """The first block that holds the maximum, and then the first place in it."""
    shape = site.input(0).shape.static
    if (axis := ranked_axis(site)) is None or shape[axis] <= WHOLE_IN_FLOAT16:
        return None
    size, rows = shape[axis], math.prod(shape) // shape[axis]
    count, length = _blocks(size)

    def find(b: Editor) -> Ref:
        x = transposed(b, scores(b), [*range(axis), *range(axis + 1, len(shape)), axis])
        # The first values fill up the last block. They cannot win there, since they tie with an earlier place.
        x = taken(b, reshaped(b, x, [1, 1, rows, size]), 3, [place % size for place in range(count * length)])
        x = reshaped(b, x, [1, rows, count, length])
        block = _arg_max(b, reshaped(b, b.op("REDUCE_MAX", x, [3], keep_dims=True), [1, 1, rows, count]))
        places = reshaped(b, _arg_max(b, x), [1, 1, rows, count])
        place = b.op("REDUCE_MAX", b.op("MUL", places, one_hot(b, block, count)), [3], keep_dims=True)
        block, place = (cast(b, part, INT32) for part in (block, place))
        return cast(b, as_output(b, b.op("ADD", b.op("MUL", block, np.int32(length)), place)), site.output.dtype)

    summary = f"find the block of {site.op} and the place in it apart, and join them in int32"
    return instead(site, summary, find, largest=FINITE, whole_up_to=max(count, length))


@rule("ONE_HOT")
def one_hot_in_blocks(site: Site) -> Outcome:
    """An index that is out of range has no block, or a place that is cut off."""
    if not site.input(1).has_value or (depth := site.input(1).value.item()) <= WHOLE_IN_FLOAT16:
        return None
    rows = site.input(0).size or 0
    count, length = _blocks(depth)

    def marks(b: Editor) -> Ref:
        indices, box = b.operand(0), [1, rows, count, length]
        divisor = np.array(length, indices.spec.dtype)
        block = reshaped(b, one_hot(b, b.op("FLOOR_DIV", indices, divisor), count), [1, rows, count, 1])
        place = reshaped(b, one_hot(b, b.op("FLOOR_MOD", indices, divisor), length), [1, rows, 1, length])
        both = b.op("MUL", tiled(b, block, box), tiled(b, place, box))
        return taken(b, reshaped(b, both, [1, 1, rows, count * length]), 3, range(depth))

    summary = "split the indices of ONE_HOT into a block and a place in it"
    return one_hot_change(site, summary, marks, max(count, length))


def split_at_an_end(site: Site) -> Outcome:
    """For integers that are inputs or outputs of the model. The CPU can have those without parting the GPU's nodes."""
    if site.op == "ONE_HOT":
        return None if site.producer() else one_hot_in_blocks(site)
    readers = site.consumers()
    while readers and all(reader.op in ("RESHAPE", "CAST") for reader in readers):
        readers = [later for reader in readers for later in reader.consumers()]
    return None if readers else arg_max_in_blocks(site)
