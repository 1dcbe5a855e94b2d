"""Every pass of the GPU delegates that changes or merges nodes, for the manual, in the order in which they run."""

from typing import NamedTuple


class Pass(NamedTuple):
    name: str
    """As in the classic delegate's source."""
    does: str
    status: str = "emulated"
    defects: str = ""
    """The codes of what follows from it."""


_FOLDS = "folded-broadcast lost-output"
_OFF = "not emulated: it runs only with the preference `SUSTAINED_SPEED`"

TRANSFORMATIONS = (
    Pass("add_quant_adjustments", "Rounds each 8-bit result to its steps"),
    Pass("remove_degenerate_upsampling", "Drops a resize to the same size", defects="lost-output"),
    Pass("remove_single_input_add", "Drops an ADD whose inputs have one maker", defects="dropped-node"),
    Pass("remove_single_input_concat", "The same for a CONCATENATION", defects="dropped-node lost-output"),
    Pass("remove_identity_reshape", "Drops a RESHAPE that changes nothing on the GPU"),
    Pass("remove_identity_strided_slice", "Drops a slice of everything", defects="lost-output"),
    Pass("make_padding_from_concat", "Turns a CONCATENATION with zeros into a PAD", defects="folded-padding"),
    Pass("make_fully_connected_from_convolution", "Turns a 1x1 convolution of one pixel into a dense layer"),
    Pass("merge_densify", "Folds sparse weights into their convolution"),
    Pass("merge_padding_with_*", "Folds a PAD into a convolution or a pool", defects="folded-padding lost-output"),
    Pass("merge_convolution_with_mul, _add", "Folds a constant MUL or ADD into the layer before", defects=_FOLDS),
    Pass(
        "merge_add_with_convolution",
        "Folds a constant ADD into the unpadded, ungrouped convolution after",
        defects=f"{_FOLDS} folded-past-the-end",
    ),
    Pass(
        "merge_mul_with_convolution",
        "Folds a constant MUL into the layer after",
        defects=f"{_FOLDS} folded-into-groups folded-past-the-end",
    ),
    Pass("add_bias", "Gives a layer without a bias one of zeros", "harmless"),
    Pass(
        "merge_padding_with_add",
        "Drops a PAD that appends channels before an ADD",
        defects="folded-channel-padding output-inside-kernel",
    ),
    Pass("global_pooling_to_reduce_op", "Turns an AVERAGE_POOL_2D of a whole image into a MEAN"),
)

SELECTORS = (
    Pass("TryDW7x7Conv2To6ConcatConv8to8", "One kernel for a block of fixed sizes", _OFF),
    Pass("TryThinPointwiseFuser", "One kernel for a few thin layers. It never asks for inner outputs.", _OFF),
    Pass("TryFCFCAdd", "One kernel for two dense layers and their sum, on desktop GPUs", _OFF),
    Pass(
        "TryFusedPointwiseConv",
        "One kernel for branches of SLICE, MUL and SUM or MEAN that are joined",
        defects="lookalike-pattern output-inside-kernel",
    ),
    Pass(
        "TryMeanStdDevNormalization",
        "One float32 kernel for MEAN, SUB, SQUARE, MEAN, ADD, RSQRT and MUL",
        defects="lookalike-pattern output-inside-kernel norm-fusion",
    ),
    Pass("(`litert-gpu` only)", "One float32 kernel for a normalization by two moments", defects="norm-fusion"),
    Pass(
        "(`litert-gpu` only)",
        "A reduction adds two tensors as it reads them",
        defects="half-added-start output-inside-kernel",
    ),
)

LINKS = (
    Pass(
        "MergeElementwiseNodes",
        "Joins runs of elementwise ops, and f(x) with x or g(x)",
        defects="output-also-read slopes-collide",
    ),
    Pass(
        "MergeNodes",
        "Appends an elementwise op to the kernel that makes its first operand",
        defects="broadcast-changes-type slopes-collide merged-bitcast",
    ),
    Pass("OpenGL's shader fusion", "Appends an elementwise shader to the one before", defects="output-also-read"),
)

KERNELS = (
    Pass("SOFTMAX, two passes", "Adreno 6xx and later. It subtracts no maximum.", defects="masked-softmax"),
    Pass("SOFTMAX, three passes", "Mali and the others. It subtracts each row's maximum.", "harmless"),
    Pass(
        "Softmax1x1",
        "For at most 256 rows, and no more rows than channels. An infinite logit is NaN while it seeks the maximum.",
        "emulated for a driver whose `max` passes over NaN",
    ),
    Pass("Reduce", "Sums in float32. It masks the spare lanes by multiplying.", defects="beside-infinity"),
    Pass(
        "Work groups of Reduce and the normalization",
        "Each maker has its own sizes, and so its own order of summing in float32",
        "harmless",
    ),
)

PASSES = {
    "Graph transformations": TRANSFORMATIONS,
    "Selectors of one kernel for several nodes": SELECTORS,
    "Linking of kernels": LINKS,
    "Kernels for SOFTMAX, reductions and normalizations": KERNELS,
}
