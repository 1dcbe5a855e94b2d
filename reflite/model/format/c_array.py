"""A model that comes as source code: the array that `xxd -i` and its like write into model.cc or model.h."""

import re

from reflite.errors import ModelFileError

_COMMENT = re.compile(rb'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_DECLARATION = re.compile(
    rb"(?:\barray<[^<>;]{1,200}>\s*|\b(?=\w{1,200}\s*\[))(\w{1,200})(?:\s*\[[^\]\n]{0,200}\])?([^;={}\[\]]{0,200})([=;{])"
)
_NO_VALUE = re.compile(rb"^[ \t]*#.*|\([a-z_8 ]{1,20}\)", re.MULTILINE)
"""Lines of the preprocessor, and casts."""
_SOURCE = re.compile(rb"#\s*(?:include|if|pragma|define)|\b(?:char|u?int8_t|byte)\b|^\s*/[/*]", re.MULTILINE)
_TEXT = re.compile(rb'"((?:[^"\\\n]|\\.)*)"')
_MARK = b"TFL3"


def is_source(head: bytes) -> bool:
    return _SOURCE.search(_in_one_byte(head)) is not None and b"\0" not in _in_one_byte(head)


def _in_one_byte(data: bytes) -> bytes:
    """A PowerShell redirect writes UTF-16."""
    return data.decode("utf-16", "replace").encode() if data[:2] in (b"\xff\xfe", b"\xfe\xff") else data


def model_in_source(data: bytes, name: str, member: str | None) -> bytes:
    """The only array that holds a model, or the one of that name."""
    text = _COMMENT.sub(lambda found: found[1] or b" ", _in_one_byte(data))
    models, declared = {}, []
    for found in _DECLARATION.finditer(text):
        array = found[1].decode()
        if found[3] == b";":
            declared.append(array)
        elif (content := _content(text, found.end(), name, array))[4:8] == _MARK:
            models[array] = content
    chosen = [array for array in models if member in (None, array)]
    if len(chosen) == 1:
        return models[chosen[0]]
    if models:
        choices = "".join(f"\n  {name}::{array}" for array in list(models)[:20])
        raise ModelFileError(f"{name} has several arrays, or none of that name. Choose one after ::{choices}")
    if declared:
        raise ModelFileError(f"{name} only declares the array {declared[0]}. Name the .cc or .cpp file that holds it.")
    raise ModelFileError(f"{name} is source code, and none of its arrays holds a TFLite model. Name the .tflite file.")


def _content(text: bytes, start: int, name: str, array: str) -> bytes:
    """Empty if it is no array of bytes."""
    if strings := re.compile(rb'\s*\{?((?:\s*"(?:[^"\\\n]|\\.)*")+)').match(text, start):
        try:
            return b"".join(each.decode("unicode_escape").encode("latin-1") for each in _TEXT.findall(strings[1]))
        except UnicodeError:
            return b""
    end = text.find(b"}", start)
    words = _NO_VALUE.sub(b" ", text[start : end if end >= 0 else None]).replace(b"{", b" ").replace(b",", b" ").split()
    values = bytearray()
    for word in words:
        if (value := _byte(word)) is None:
            if values[4:8] == _MARK:
                shown = word[:20].decode("ascii", "replace")
                raise ModelFileError(f"In {name}, value {len(values):,} of {array} is {shown!r}, which is no byte.")
            return b""
        values.append(value)
    return bytes(values)


def _byte(word: bytes) -> int | None:
    if word.startswith(b"'\\x"):
        word = b"0x" + word[3:-1]
    try:
        value = int(word.rstrip(b"uU"), 0)
    except ValueError:
        return None
    return value % 256 if -128 <= value < 256 else None
