import gzip
import io
import random
import struct
import zipfile
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as official

import reflite
from examples.build import EXAMPLES, sound
from reflite import ModelBuilder, load, to_bytes
from reflite.errors import LimitError, ModelFileError, RefliteError, UsageError
from reflite.kernels.dtypes import OPAQUE, STRING
from reflite.model.format.encode import encode
from reflite.model.format.layout import TENSOR_TYPES
from reflite.model.graph import Buffer, Tensor
from reflite.model.storage import SparseLevel, Sparsity, pack
from tests.support import Q, assert_matches_official, draw, run_official


def repacked(model, change):
    """The file after a change made with the official schema."""
    graph = official.ModelT.InitFromPackedBuf(to_bytes(model), 0)
    change(graph)
    builder = flatbuffers.Builder()
    builder.Finish(graph.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def zipped(members, compression=zipfile.ZIP_STORED, before=b""):
    file = io.BytesIO(before)
    with zipfile.ZipFile(file, "a", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_model_survives_both_writers(example):
    assert load(to_bytes(example())) == example()
    assert load(repacked(example(), lambda graph: None)) == example()


@pytest.mark.parametrize("dtype", [dtype for dtype in TENSOR_TYPES if dtype not in OPAQUE])
def test_constants_of_every_type(dtype):
    value = np.array([b"", b"a\0", b"\xff"], object) if dtype == STRING else np.array([1, 0, -2]).astype(dtype)
    b = ModelBuilder()
    (tensor,) = load(to_bytes(b.build(b.constant(value)))).main.tensors
    assert tensor.array().dtype == dtype
    assert tensor.array().tolist() == value.tolist()


def test_narrow_integers_put_the_first_value_in_the_low_bits():
    assert pack(np.array([1, -1, 7]).astype("int4")) == b"\xf1\x07"
    assert pack(np.array([1, -1, 0, -2, 1]).astype("int2")) == bytes([0b10001101, 1])


def test_weights_are_views_of_the_file(tmp_path):
    reflite.save(sound(), tmp_path / "m.tflite")
    model = load(tmp_path / "m.tflite")
    weights = model.main.tensors[1].array()
    assert np.shares_memory(weights, np.frombuffer(model.content, np.uint8))
    assert not weights.flags.writeable


def test_weights_after_the_flatbuffer():
    graph = sound().main
    tensors = [replace(t, buffer=t.buffer and replace(t.buffer, after_flatbuffer=True)) for t in graph.tensors]
    model = sound().with_subgraph(0, replace(graph, tensors=tuple(tensors)))
    assert load(to_bytes(model)) == model
    x = [draw([1, 8, 8, 3])]
    np.testing.assert_array_equal(run_official(model, x), run_official(sound(), x))


def test_metadata_signatures_and_the_label_archive_are_kept():
    b = ModelBuilder()
    model = b.build(b.op("ABS", b.input("x", [None, 2], np.int8, Q(0.5, 3))), signature="serve")
    model = replace(model, metadata=(("TFLITE_METADATA", Buffer(memoryview(b"meta"))),))
    read = load(zipped({"labels.txt": "cat\ndog"}, before=to_bytes(model)))
    longer = to_bytes(replace(read, description="a longer text moves the archive" * 9))
    assert replace(load(longer), description=read.description) == read
    with zipfile.ZipFile(io.BytesIO(longer)) as archive:
        assert archive.read("labels.txt") == b"cat\ndog"
    (directory,) = struct.unpack_from("<I", longer, len(longer) - 6)
    assert longer[directory : directory + 4] == b"PK\x01\x02"


def test_block_sparse_weights():
    levels = (SparseLevel("DENSE", 2), SparseLevel("SPARSE_CSR", 0, (0, 1, 3), (1, 0, 1)), SparseLevel("DENSE", 2))
    b = ModelBuilder()
    values = Buffer(memoryview(np.arange(1, 7, dtype=np.float32).tobytes()))
    sparse = b.add(Tensor("w", np.dtype("f"), (2, 4), values, sparsity=Sparsity((0, 1, 2), (1,), levels)))
    model = b.build(b.op("ADD", b.op("DENSIFY", sparse), b.input("x", [2, 4])))
    assert load(to_bytes(model)) == model
    assert model.main.tensors[0].array().tolist() == [[0, 0, 1, 2], [3, 4, 5, 6]]
    assert_matches_official(model, [draw([2, 4])])


def test_an_old_file_fills_only_the_narrow_op_code():
    def forget_wide_codes(graph):
        for code in graph.operatorCodes:
            code.builtinCode = 0

    assert load(repacked(sound(), forget_wide_codes)) == sound()


def test_missing_options_read_as_zeros_and_stay_missing():
    def drop_options(graph):
        node = graph.subgraphs[0].operators[0]
        node.builtinOptions, node.builtinOptionsType = None, 0

    model = load(repacked(sound(), drop_options))
    assert model.main.nodes[0].options["dilation_h_factor"] == 0
    assert load(to_bytes(model)) == model


def test_an_unknown_field_is_never_dropped():
    def use_a_newer_table(graph):
        graph.subgraphs[0].operators[0].builtinOptionsType = 250

    model = load(repacked(sound(), use_a_newer_table))
    with pytest.raises(ModelFileError, match="member 250 of BuiltinOptions"):
        to_bytes(model)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "Git LFS pointer"),
        (b"\r\n<!DOCTYPE html><html>", "web page"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        (b"\x08\x07\x12\x07tf2onnx\x1a", "ONNX"),
        (gzip.compress(to_bytes(sound())), "gzip"),
        (b'{"payload": 1}', "JSON"),
        (to_bytes(sound())[:900], "truncated"),
        (to_bytes(sound())[:5], "truncated"),
        (zipped({"config.json": "{}"}), "no TFLite model"),
        (zipped({"a.tflite": to_bytes(sound())})[:-30], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(cli, tmp_path, content, named):
    (tmp_path / "m.tflite").write_bytes(content)
    reply = cli("explain", "m.tflite")
    assert reply.status == 2
    assert named in " ".join(reply.err.split())


@pytest.mark.parametrize("example", EXAMPLES)
def test_damage_is_refused_or_tolerated(example, monkeypatch):
    monkeypatch.setattr("reflite.backends.runners.installed", lambda module: False)  # it tests reflite alone
    rng, content, refused = random.Random(0), to_bytes(example()), 0
    for _ in range(150):
        data = bytearray(content)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255])
        try:
            with reflite.limited(tensor_bytes=1 << 24):
                reflite.explain(data)
                reflite.run(data)
        except RefliteError:
            refused += 1
    assert 0 < refused < 150


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_models_inside_archives(tmp_path, compression):
    first, second = (to_bytes(example()) for example in EXAMPLES[:2])
    task = zipped({"detector": first, "labels.txt": "a"}, compression)
    assert load(task) == load(first)
    (tmp_path / "app.apk").write_bytes(zipped({"assets/a.task": task, "assets/b.tflite": second}, compression))
    with pytest.raises(ModelFileError, match=r"(?s)2 models.*app.apk::assets/a.task/detector"):
        load(tmp_path / "app.apk")
    assert load(f"{tmp_path}/app.apk::b.tflite") == load(second)
    assert load(f"{tmp_path}/app.apk::detector") == load(first)


def test_an_archive_that_expands_too_far_is_refused():
    archive = zipped({"m.tflite": to_bytes(sound()) + bytes(1 << 20)}, zipfile.ZIP_DEFLATED)
    with reflite.limited(archive_bytes=1 << 19), pytest.raises(LimitError, match="--limit archive-bytes"):
        load(archive)


def test_a_model_inside_litertlm():
    content = to_bytes(sound())
    kind = {"key": "model_type", "value": ("LiteRtLmText", {"value": "tf_lite_embedder"})}
    section = {"items": [kind], "begin_offset": 1024, "end_offset": 1024 + len(content), "data_type": 3}
    header = encode("LiteRtLmHeader", {"sections": {"objects": [{"data_type": 4}, section]}}, b"\0\0\0\0")
    head = b"LITERTLM" + struct.pack("<4IQ", 1, 0, 0, 0, 32 + len(header)) + header
    assert load(head.ljust(1024, b"\0") + content + b"tokenizer") == sound()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"old")
    with pytest.raises(ModelFileError):
        reflite.save(replace(sound(), unknown_fields=("field 99 of Tensor",)), tmp_path / "m.tflite")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_builder_names_mistakes():
    b = ModelBuilder()
    x = b.input("x", [2, 3])
    with pytest.raises(UsageError, match="no option 'axes'"):
        b.op("CONCATENATION", x, x, axes=1)
    with pytest.raises(UsageError, match="2x3 and 4"):
        b.op("ADD", x, np.ones(4, np.float32))
