"""Time a 224x224 MobileNet in float16 emulation against the real accelerator with a cold shader cache.

    REFLITE_VULKAN=PREFIX python bench/float16.py

The exit status is 1 if the emulation is the slower one, or if its output differs from the real one.
"""

import sys
import time

import numpy as np

from reflite.backends.accelerator import Accelerator
from reflite.cli.console import progress
from reflite.errors import UsageError
from reflite.gpu_emulator.emulate import emulated_program
from reflite.kernels.dtypes import Array
from reflite.model.build import ModelBuilder, Ref
from reflite.model.graph import Model

# Each separable block's output channels and stride.
BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]


def mobilenet(rng: np.random.Generator) -> Model:
    """MobileNetV1's layers, with random weights."""
    b = ModelBuilder()

    def layer(op: str, x: Ref, shape: tuple[int, ...], terms: int, channels: int, stride: int = 1) -> Ref:
        weights = rng.normal(0, (2 / terms) ** 0.5, shape).astype(np.float32)
        bias = rng.normal(0, 0.1, channels).astype(np.float32)
        return b.op(op, x, weights, bias, padding="SAME", stride_h=stride, stride_w=stride, activation="RELU6")

    x, width = layer("CONV_2D", b.input("image", [1, 224, 224, 3]), (32, 3, 3, 3), 27, 32, 2), 32
    for channels, stride in BLOCKS:
        x = layer("DEPTHWISE_CONV_2D", x, (1, 3, 3, width), 9, width, stride)
        x, width = layer("CONV_2D", x, (channels, 1, 1, width), width, channels), channels
    pooled = b.op("MEAN", x, [1, 2])
    return b.build(b.op("FULLY_CONNECTED", pooled, rng.normal(0, 1 / 32, (1000, width)).astype(np.float32)))


def emulated(model: Model, image: Array) -> Array:
    program = emulated_program(model, delegate="litert-gpu", precision="fp16")
    frame = program.start([image])
    with progress("Emulating") as advance:
        for _ in program.steps(frame):
            advance(frame.position, len(model.main.nodes))
    return frame.outputs[0]


def main() -> int:
    rng = np.random.default_rng(0)
    model, image = mobilenet(rng), rng.uniform(-1, 1, (1, 224, 224, 3)).astype(np.float32)
    accelerator = Accelerator(environment={"MESA_SHADER_CACHE_DISABLE": "true"})
    accelerator.start()  # starting the process and the driver is not counted

    start = time.perf_counter()
    ours = emulated(model, image)
    middle = time.perf_counter()
    run = accelerator.run(model, [image])
    emulation, real = middle - start, time.perf_counter() - middle
    if run.failure:
        raise UsageError(f"The accelerator failed: {run.failure.message}")

    equal = float(np.mean(ours == run.tensors[model.main.outputs[0]]))
    print(f"emulation         {emulation:5.1f} s")
    print(f"real accelerator  {real:5.1f} s  (compile, and run once)")
    print(f"equal outputs     {equal:7.1%}")
    return int(emulation > real or equal < 1)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
