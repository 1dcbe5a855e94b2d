import numpy as np
import pytest
from PIL import Image

from reflite import ModelBuilder
from reflite.errors import UsageError
from reflite.inputs.feed import feed_for
from tests.support import Q

VALUES = np.array([[1.5, -2, 0.25], [4, 5, 6]], np.float32)


def taking(*inputs):
    b = ModelBuilder()
    return b.build(*(b.input(*arguments) for arguments in inputs))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", b"1.5,-2,0.25\n4,5,6\n"),
        ("x.csv", b'\xef\xbb\xbfa,b,c\r\n"1.5", -2, 2.5e-1\r\n\r\n4,5,6,\r\n'),
        ("x.csv", b"Run of May\nch1;ch2;ch3\n1,5;-2;0,25\n4;5;6\n"),
        ("x.tsv", "1.5\t\N{MINUS SIGN}2\t0.25\r4\t5\t6".encode("utf-16")),
        ("x.txt", b"# comment\n1.5 -2 0.25 4 5 6"),
        ("x.json", b"[1.5, -2, 0.25, 4, 5, 6]"),
        ("x.JSON", b'\xef\xbb\xbf{"x": [[1.5, -2, 0.25], [4, 5, 6]]}'),
        ("x.bin", VALUES.tobytes()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (value,) = feed_for(taking(("x", [2, 3])), tmp_path / name).arrays()
    assert value.dtype == np.float32
    np.testing.assert_array_equal(value, VALUES)


def test_archives_match_by_name_or_position_and_resize(tmp_path):
    model = taking(("a", [1]), ("b", [1]))
    np.savez(tmp_path / "named.npz", b=np.ones(2), a=np.ones(3))
    np.savez(tmp_path / "plain.npz", np.ones(2), np.ones(3))
    assert feed_for(model, tmp_path / "named.npz").shapes == ((3,), (2,))
    assert feed_for(model, tmp_path / "plain.npz").shapes == ((2,), (3,))
    assert feed_for(model, {"b": np.ones(1)}).is_random


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (np.zeros((1, 3, 8, 8), np.float32), "channels-first"),
        (np.zeros((8, 8, 3), np.float32), "batch axis"),
        (np.zeros(192, np.float32), "reshape it to 1x8x8x3"),
        (np.zeros((1, 8, 8, 3), np.uint8), "normaliz"),
        (bytes(192), "uint8 or int8 instead of float32. It could also be an image of 4x4"),
        (bytes(256), "grey"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_likely_mistake_is_named(tmp_path, value, hint):
    if isinstance(value, bytes):
        (tmp_path / "x.bin").write_bytes(value)
        value = tmp_path / "x.bin"
    with pytest.raises(UsageError, match=hint):
        feed_for(taking(("x", [1, 8, 8, 3])), value)


def test_floats_for_a_quantized_input():
    model = taking(("x", [2], np.int8, Q(0.5, 3)))
    feed = feed_for(model, np.array([1.4, 900]))
    assert feed.arrays()[0].tolist() == [6, 127]
    assert "round(x / 0.5) + 3" in feed.notes[0] and "clipped" in feed.notes[1]
    whole = np.array([0.0, 2.0])
    assert feed_for(model, whole).arrays()[0].tolist() == [0, 2]
    assert feed_for(model, samples=[whole]).arrays()[0].tolist() == [3, 7]


def test_a_bad_cell_is_placed(tmp_path):
    (tmp_path / "x.csv").write_text("1,2,3\n4,,6")
    with pytest.raises(UsageError, match="Line 2"):
        feed_for(taking(("x", [2, 3])), tmp_path / "x.csv")


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "x.npz", np.array([{}], object))
    with pytest.raises(UsageError, match="never unpickles"):
        feed_for(taking(("x", [1])), tmp_path / "x.npz")


@pytest.mark.parametrize(
    ("tensor", "normalize", "pixel"),
    [
        (("x", [1, 8, 8, 3]), "-1..1", [1, -1, -0.6]),
        (("x", [1, 3, 8, 8]), "0..1", [1, 0, 0.2]),
        (("x", [1, 8, 8, 3], np.uint8), None, [255, 0, 51]),
        (("x", [1, 8, 8, 3], np.int8, Q(1 / 255, -128)), "0,255", [127, -128, -77]),
    ],
)
def test_images(tmp_path, tensor, normalize, pixel):
    Image.new("RGB", (20, 10), (255, 0, 51)).save(tmp_path / "x.png")
    (value,) = feed_for(taking(tensor), tmp_path / "x.png", normalize=normalize).arrays()
    assert list(value.shape) == tensor[1]
    np.testing.assert_allclose(value[0, :, 0, 0] if tensor[1][1] == 3 else value[0, 0, 0], pixel, atol=1e-6)


def test_an_image_needs_a_stated_normalization(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "x.png")
    with pytest.raises(UsageError, match="--normalize"):
        feed_for(taking(("x", [1, 8, 8, 3])), tmp_path / "x.png")
