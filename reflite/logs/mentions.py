"""What any tool's line names that a file can confirm: a tensor, a node, a shape, a size, or an op in any spelling."""

import re
from collections.abc import Collection, Iterator

from reflite.model.graph import Subgraph

_FAILURE = re.compile(
    r"(?i)error|fail|exception|fatal|abort|signal|segmentation|cannot|unable|unsupported|not supported|invalid"
)
_ROUTINE = re.compile(r"Created TensorFlow Lite|Initialized TensorFlow Lite|Replacing \d+ (out of \d+ )?node")
_FRAME = re.compile(r'\s*(?:at [\w.$<>]+\(|File "|#\d+ )')
_ABOUT_AN_OP = re.compile(r"(?i)\b(?:op|ops|operators?|operations?|opcode|layer|node|kernel)\b")
_NODE_NUMBER = re.compile(r"(?i)\b(?:operator|operation|node|op)(?: number| index)?[ :=#_]{1,3}(\d{1,9})\b")
_OTHER_SPELLINGS = {
    "CONV_2D": ("conv", "convolution", "convolution2d"),
    "DEPTHWISE_CONV_2D": ("depthwiseconv", "depthwiseconvolution2d", "depthwiseconv2dnative"),
    "TRANSPOSE_CONV": ("transposeconvolution2d", "deconvolution", "conv2dtranspose", "transposeconv2d"),
    "FULLY_CONNECTED": ("dense", "innerproduct"),
    "MAX_POOL_2D": ("maxpool", "pooling2d"),
    "AVERAGE_POOL_2D": ("avgpool", "averagepool", "pooling2d"),
    "CONCATENATION": ("concat",),
    "LOGISTIC": ("sigmoid",),
    "ADD": ("addition",),
    "SUB": ("subtraction",),
    "MUL": ("multiplication", "multiply"),
    "DIV": ("division",),
    "MEAN": ("reducemean",),
    "SUM": ("reducesum",),
    "PACK": ("stack",),
    "UNPACK": ("unstack",),
    "BATCH_MATMUL": ("matmul",),
}
_SHORTEST_NAME = 4
_SMALLEST_SIZE = 64
"""Smaller numbers match a tensor's size by chance."""
_MOST_LINES = 200


def own_lines(text: str) -> list[str]:
    """Without those that every run prints."""
    return [line.strip()[:600] for line in text.splitlines() if line.strip() and not _ROUTINE.search(line)]


def failing_lines(text: str) -> list[str]:
    return [line for line in own_lines(text) if _FAILURE.search(line) and not _FRAME.match(line)][:_MOST_LINES]


def tensors_named(line: str, graph: Subgraph) -> list[int]:
    """A name that is a plain word counts only in quotes."""
    quoted = set(re.findall(r"['\"`]([^'\"`]+)['\"`]", line))
    words = {word.rstrip(".:") for word in re.findall(r"[\w/:;.\-]+", line) if re.search(r"[/:;]\w", word)}
    names = {name for name in quoted | words if len(name) >= _SHORTEST_NAME}
    return [index for index, tensor in enumerate(graph.tensors) if tensor.name in names]


def ops_named(line: str, ops: Collection[str]) -> list[str]:
    """Many ops are English words too, so one counts only if it is written like a name, on a line about ops."""
    words = re.findall(r"\b[A-Z]\w+|\b[a-z]+_\w+|(?<=['\"`])[a-z]\w+", line) if _ABOUT_AN_OP.search(line) else []
    spelled = {
        _plain(re.sub(r"^(?:ANEURALNETWORKS_|kTfLiteBuiltin|BuiltinOperator_)|(?:Op)?(?:Layer)?(?:Builder)?$", "", w))
        for w in words
    }
    return sorted(op for op in ops if not spelled.isdisjoint((_plain(op), *_OTHER_SPELLINGS.get(op, ()))))


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def nodes_numbered(line: str, graph: Subgraph) -> Iterator[int]:
    """A delegate's own node lies past the file's last."""
    return (int(number) for number in _NODE_NUMBER.findall(line) if int(number) < len(graph.nodes))


def shapes_named(line: str) -> list[tuple[int, ...]]:
    """Written as [1, 8, 3], (1, 8, 3) or 1x8x3."""
    found = re.findall(r"[\[(](\d{1,9}(?:, ?\d{1,9}){1,7})[\])]|\b(\d{1,9}(?: ?x ?\d{1,9}){2,7})\b", line)
    return list(dict.fromkeys(tuple(map(int, re.findall(r"\d+", "".join(each)))) for each in found))


def sizes_named(line: str) -> list[int]:
    """The numbers on a line about sizes, without those of source lines and error codes."""
    if not re.search(r"(?i)bytes|size|length", line):
        return []
    numbers = re.findall(r"(?<![\w.:\-])(?<!line )(?<!code )\d{1,12}(?![\w:]|\.\d)", line)
    return [number for number in dict.fromkeys(map(int, numbers)) if number >= _SMALLEST_SIZE]
