"""The small models with which the web's and MediaPipe's tables are measured, and the probes' recordings."""

import io
import json
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from flatbuffers import Builder

from reflite import ModelBuilder
from reflite.kernels.spec import Quantization
from reflite.model.format import metadata
from reflite.model.graph import Buffer

OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
"""A command after this has no network but its own loopback. Linux only."""
_FOLDER = Path(__file__).parents[1] / "tests" / "targets" / "recorded"


def recorded(target):
    return json.loads((_FOLDER / f"{target}.json").read_text())["models"]


def record(target, version, models):
    document = {"format": 1, "version": version, "models": models}
    (_FOLDER / f"{target}.json").write_text(json.dumps(document, indent=1) + "\n")


def _ramp(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 5 + 1).reshape(shape).astype(dtype)


def _flat(dtype, batch=1):
    b = ModelBuilder()
    quant = Quantization.of(0.1) if dtype in (np.int8, np.uint8, np.int16) else None
    return b.build(b.op("REVERSE_V2", b.input("x", [batch, 4], dtype, quant), [1])), [_ramp(1, 4, dtype=dtype)]


def _int8_inside():
    b = ModelBuilder()
    small = b.op("QUANTIZE", b.input("x", [1, 4]), dtype=np.int8, quant=Quantization.of(0.1))
    return b.build(b.op("DEQUANTIZE", small, dtype=np.float32)), [_ramp(1, 4)]


def _recurrent():
    b = ModelBuilder()
    state = b.op("RNN", b.input("x", [1, 4]), _ramp(2, 4), _ramp(2, 2) / 20, _ramp(2), b.variable([1, 2]))
    return b.build(state), [_ramp(1, 4)]


def _tiled(then=None):
    b = ModelBuilder()
    x, counts = b.input("x", [2]), b.input("counts", [1], np.int32)
    result = b.op("TILE", x, counts)
    if then == "TILE":
        result = b.op("TILE", result, counts)
    if then == "SUM":
        result = b.op("SUM", result, [0], keep_dims=True)
    return b.build(result), [_ramp(2), np.array([3], np.int32)]


WEB = {
    **{name: partial(_flat, np.dtype(name).type) for name in "float32 int32 uint8 int8 int16 int64 bool".split()},  # noqa: SIM905
    "int8 inside": _int8_inside,
    "open batch": partial(_flat, np.float32, None),
    "variable tensor": _recurrent,
    "dynamic output": _tiled,
    "later dynamic output": partial(_tiled, "TILE"),
    "dynamic inside": partial(_tiled, "SUM"),
}


def _classifier(dtype=np.float32, shape=(1, 8, 8, 3), has_range=True, outputs=1):
    b = ModelBuilder()
    x = b.input("image", shape, dtype, None if dtype == np.float32 else Quantization.of(1 / 256))
    model = b.build(*(b.op("MEAN", x, [1, 2]) for _ in range(outputs)))
    is_stated = has_range and dtype == np.float32
    return metadata.with_normalization(model, [0], [255]) if is_stated else model, None


def _labelled(count):
    b, archive = Builder(), io.BytesIO()
    name = b.CreateString("labels.txt")
    b.StartObject(3)
    b.PrependUOffsetTRelativeSlot(0, name, 0)
    b.PrependInt8Slot(2, 2, 0)  # labels of an axis
    scores = metadata._written(b, {6: metadata._vector(b, [b.EndObject()]), 0: name})
    sides = {2: metadata._vector(b, [metadata._written(b, {0: name})]), 3: metadata._vector(b, [scores])}
    b.Finish(metadata._written(b, {3: metadata._vector(b, [metadata._written(b, sides)])}), b"M001")
    with zipfile.ZipFile(archive, "w") as labels:
        labels.writestr("labels.txt", "".join(f"class {number}\n" for number in range(count)))
    entry = ("TFLITE_METADATA", Buffer(memoryview(bytes(b.Output()))))
    return replace(_classifier(np.uint8)[0], metadata=(entry,), trailer=archive.getvalue()), None


MEDIAPIPE = {
    "float32": _classifier,
    "float32 without a range": partial(_classifier, has_range=False),
    "uint8": partial(_classifier, np.uint8),
    "int8": partial(_classifier, np.int8),
    "grey": partial(_classifier, shape=(1, 8, 8, 1)),
    "four channels": partial(_classifier, shape=(1, 8, 8, 4)),
    "channels first": partial(_classifier, shape=(1, 3, 8, 8)),
    "batch of 2": partial(_classifier, shape=(2, 8, 8, 3)),
    "detector without metadata": partial(_classifier, np.uint8, outputs=4),
    "3 labels for 3 classes": partial(_labelled, 3),
    "2 labels for 3 classes": partial(_labelled, 2),
}
