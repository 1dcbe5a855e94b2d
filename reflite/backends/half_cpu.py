"""XNNPACK on a core with float16 arithmetic: each partial sum, weight and result is rounded to float16."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reflite.backends.local import Local
from reflite.backends.protocol import Backend
from reflite.gpu_emulator.shaders.half import Arithmetic, nearest
from reflite.gpu_emulator.shaders.profiles import IEEE
from reflite.gpu_emulator.shaders.sums import matmul
from reflite.kernels.contract import OPS, OpFunction, Prepared
from reflite.kernels.dtypes import FLOAT16, FLOAT32, Array
from reflite.kernels.fused import Activation
from reflite.kernels.native_float16 import ONLY_ON_XNNPACK
from reflite.kernels.nn.window import Window
from reflite.kernels.spec import Spec
from reflite.model.graph import Model, Node
from reflite.runtime.program import Program
from reflite.runtime.site import sites_of

SUMS = ("CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")
"""The ops whose sums can be long enough for their order to matter."""
_ON_XNNPACK = ONLY_ON_XNNPACK | {
    *("ADD", "MUL", "NEG", "MAXIMUM", "MINIMUM", "LOGISTIC", "TANH", "GELU", "SOFTMAX", "SIN", "COS"),
    *("MAX_POOL_2D", "TRANSPOSE_CONV", "RESIZE_BILINEAR"),
}
_KEY = "reduced_precision_support"
_MATH = Arithmetic("fp16", IEEE, estimates=True)


def is_half_by_metadata(model: Model) -> bool:
    """The entry lists the types that the model allows, then "acc" and the type of its sums."""
    entry = dict(model.metadata).get(_KEY)
    types, _, sums = bytes(entry.data if entry else b"").partition(b"acc")
    return b"fp16" in types and sums.startswith(b"fp16")


def without_half_metadata(model: Model) -> Model:
    return replace(model, metadata=tuple(entry for entry in model.metadata if entry[0] != _KEY))


class HalfCpu(Local):
    def __init__(self) -> None:
        super().__init__()
        self.fidelity = "half"

    def remembering(self) -> Backend:
        twin = HalfCpu()
        twin._state = {}
        return twin

    def program(self, model: Model, shapes: Sequence[Sequence[int]]) -> Program:
        types = (FLOAT16, FLOAT32) if is_half_by_metadata(model) else (FLOAT16,)
        sites = (site for plan in Program(model).all_plans(shapes) for site in sites_of(plan, *_ON_XNNPACK))
        halved = (site for site in sites if site.is_valid and site.output.dtype in types and not site.is_hybrid)
        kernels = {site.place: OPS[site.op].altered(partial(_in_float16, site.node)) for site in halved}
        return Program(model, overrides=kernels)


def _in_float16(node: Node, original: OpFunction, *inputs: Spec | None) -> Prepared:
    prepared = original(*inputs)

    def run(*arrays: Array | None) -> Array:
        rounded = [nearest(x).astype(x.dtype) if x is not None and x.dtype == FLOAT32 else x for x in arrays]
        with np.errstate(all="ignore"):
            result = prepared.run(*rounded)
            sums = _sums(node, *rounded) if node.op in SUMS and result.size else None
            return nearest(result if sums is None else sums.reshape(result.shape)).astype(result.dtype)

    return prepared._replace(run=run)


def _sums(node: Node, x: Array | None, weights: Array | None, bias: Array | None = None) -> Array | None:
    """One term after the other. None for a grouped convolution, whose sums are short."""
    assert x is not None and weights is not None
    options = node.options
    if node.op == "BATCH_MATMUL":
        a = x.swapaxes(-1, -2) if options["adj_x"] else x
        b = weights.swapaxes(-1, -2) if options["adj_y"] else weights
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(each, batch + each.shape[-2:]).reshape(-1, *each.shape[-2:]) for each in (a, b))
        return matmul(_MATH, a, b)
    if node.op == "CONV_2D":
        if x.shape[3] != weights.shape[3]:
            return None
        strides = options["stride_h"], options["stride_w"]
        dilations = options["dilation_h_factor"], options["dilation_w_factor"]
        x = Window.of(weights.shape[1:3], strides, options["padding"], dilations).slide(x)
    matrix = weights.reshape(len(weights), -1).T
    sums = matmul(_MATH, x.reshape(1, -1, len(matrix)), matrix[None])
    return Activation.named(options["activation"])(sums if bias is None else sums + bias.ravel())
