import numpy as np
import pytest
from PIL import Image

import reflite
from examples.build import classifier, scene, sound, tiny_llm, weights
from tests.support import Q


def planar_int8():
    b = reflite.ModelBuilder()
    x = b.op("DEQUANTIZE", b.input("image", [1, 3, 12, 16], np.int8, quant=Q(2 / 255, 0)), dtype=np.float32)
    y = b.op("CONV_2D", b.op("TRANSPOSE", x, [0, 2, 3, 1]), weights(2, 3, 3, 3), weights(2))
    return b.build(b.op("QUANTIZE", y, dtype=np.int8, quant=Q(0.02, 5)))


@pytest.mark.parametrize(
    ("model", "layout", "values", "size"),
    [(classifier, "nhwc", "0..255", 6912), (planar_int8, "nchw", "-1..1", 576), (sound, "nhwc", None, 768)],
)
def test_an_image_has_the_range_that_the_graph_shows_or_none(model, layout, values, size):
    (image,) = reflite.info(model()).inputs
    assert (image.role, image.layout, image.range, image.bytes) == ("image", layout, values, size)


def test_roles_of_a_language_model():
    assert [end.role for end in reflite.info(tiny_llm()).inputs] == ["token ids", "positions", "cache", "cache"]


@pytest.mark.parametrize(
    ("build", "normalize", "extra", "step"),
    [(classifier, "0..255", (), 1), (planar_int8, "-1..1", (), 0.02), (sound, "0..1", (0, 255), 1)],
)
def test_the_python_feeds_and_reads_the_model_rightly(tmp_path, build, normalize, extra, step):
    reflite.save(build(), path := tmp_path / "it's.tflite")
    Image.fromarray(scene()).save(tmp_path / "scene.png")
    exec(reflite.info(path).code["python"], names := {})
    (wanted,) = reflite.run(path, tmp_path / "scene.png", normalize=normalize)
    wanted = wanted if step == 1 else (wanted.astype(int) - 5) * step
    np.testing.assert_allclose(
        names["predict"](Image.fromarray(scene()), *extra), wanted, atol=0.021 if step < 1 else 1e-5
    )


def test_run_shows_real_values_beside_stored_ones(cli, tmp_path):
    reflite.save(planar_int8(), tmp_path / "m.tflite")
    assert "Output 0 in real numbers" in cli("run", "m.tflite").out


FORMS = [
    lambda data: (
        "// a model {\nalignas(8) const unsigned char m[] = {\n" + ", ".join(map(hex, data)) + ",\n};\nint n = 1;"
    ),
    lambda data: f"#include <x.h>\r\nchar t[2] = {{1, 2}};\r\nuint8_t m[N] ALIGN = {{{str(list(data))[1:-1]}}};",
    lambda data: 'const char m[] =\n"' + '"\n"'.join(f"\\x{byte:02x}" for byte in data) + '";',
    lambda data: "std::array<char, N> m = {{\n#if 1\n" + ", ".join(f"(char){byte}" for byte in data) + "\n#endif\n}};",
    lambda data: "char m[] = {" + ", ".join(f"'\\x{byte:02x}'" for byte in data) + "};",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_c_array_opens_like_the_file(tmp_path, form, encoding):
    data = bytes(reflite.to_bytes(sound()))
    (tmp_path / "model.cc").write_bytes(form(data).encode(encoding))
    assert bytes(reflite.load(tmp_path / "model.cc").content) == data


def test_a_header_that_only_declares_the_array_says_so(tmp_path):
    (tmp_path / "model.h").write_text("#pragma once\nextern const unsigned char g_model[];\n")
    with pytest.raises(reflite.ModelFileError, match="only declares the array g_model"):
        reflite.load(tmp_path / "model.h")


def test_a_new_layout_moves_a_picture_of_another_size_too():
    b = reflite.ModelBuilder()
    model = b.build(b.op("RESIZE_BILINEAR", b.input("x", [1, 6, 8, 3]), np.int32([12, 16])))
    assert tuple(reflite.info(reflite.fix(model, layout="nchw").model).outputs[0].shape) == (1, 3, 12, 16)
