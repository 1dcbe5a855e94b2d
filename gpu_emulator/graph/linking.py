"""How elementwise operations are linked into the kernel before them, on OpenCL and in LiteRT's accelerator.

First each run of operations with one input becomes one. Then it is appended to the kernel that makes its input.
"""

from collections.abc import Iterator

from reflite.gpu_emulator.graph.ir import GpuGraph, Operation, Value
from reflite.gpu_emulator.graph.lowering import ELEMENTWISE


def is_linkable(operation: Operation) -> bool:
    """One that broadcasts its first operand has a kernel of its own."""
    return operation.kind in ELEMENTWISE and operation.inputs[0].shape == operation.outputs[0].shape


def linked_reader(graph: GpuGraph, value: Value) -> Operation | None:
    """The operation that is appended to the kernel that makes this value."""
    maker = value.producer
    if maker is None or len(maker.outputs) != 1 or len(value.readers) != 1 or value in graph.outputs.values():
        return None
    [reader] = value.readers
    return reader if is_linkable(reader) and reader.inputs[0] is value else None


def linked_after(graph: GpuGraph, head: Operation) -> Iterator[Operation]:
    """The operations that follow it in its kernel. Their other operands must be there when that kernel starts."""
    last = head
    while reader := linked_reader(graph, last.outputs[0]):
        if any(other.producer and other.producer.number > head.number for other in reader.inputs[1:]):
            return
        yield (last := reader)
