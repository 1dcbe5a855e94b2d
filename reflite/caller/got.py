"""The numbers that an app got, from an array file or from text that was copied out of a log."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from reflite.errors import UsageError
from reflite.inputs.files import read_archive, read_array
from reflite.kernels.dtypes import Array
from reflite.logs.claims import cleaned, read_log

GotSource = ArrayLike | os.PathLike[str] | None
"""An array, a log's text, or the path of a file as a `Path`."""
_NUMBER = re.compile(r"(?i)(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?f?|nan|inf(?:inity)?)(?!\w)")
_LIST = re.compile(r"(?i)[\[{(](?:[-+\d\s.,;\[\]{}()e…]|nan|inf(?:inity)?|(?<=\d)f)+")
_NUMBERED = re.compile(r"(?<![\w.])(\d{1,9})[\])]?\s*(?:[:=]|->)\s*(\S+)\s*$")
_MOST_CHARACTERS = 1 << 22


@dataclass(frozen=True)
class Got:
    values: Array
    """Flat, in float64."""
    places: Array
    """Where each lies in the flattened output."""
    slack: float = 0.0
    """What printing may have rounded away."""
    remark: str = ""


def read_got(source: GotSource) -> Got:
    if isinstance(source, str):
        return _of_text(source)
    if not isinstance(source, os.PathLike):
        return _of_array(np.asarray(source))
    path = Path(source)
    if path.suffix.lower() == ".npy":
        return _of_array(read_array(path))
    if path.suffix.lower() == ".npz":
        arrays = read_archive(path)
        name = max(arrays, key=lambda key: arrays[key].size, default="")
        return _of_array(arrays.get(name, np.empty(0)), f"Of its arrays, {name!r} was used." if len(arrays) > 1 else "")
    if path.suffix.lower() in (".bin", ".raw", ".dat"):
        raise UsageError(f"{path} holds raw bytes, whose type it does not say. Save the numbers as .npy or as text.")
    return _of_text(read_log(path))


def _of_array(value: Array, remark: str = "") -> Got:
    if value.dtype.kind not in "biuf" or not value.size:
        raise UsageError("What the app got holds no numbers. Give an array of numbers, or the text that it printed.")
    return Got(value.astype(float).ravel(), np.arange(value.size), remark=remark)


def _of_text(raw: str) -> Got:
    if len(raw) > _MOST_CHARACTERS:
        raise UsageError(f"The app's numbers take {len(raw):,} characters. Give the first few, or a .npy file.")
    text = cleaned(raw)
    if not re.search(r"\d\.\d", text) and re.search(
        r"\d,\d+(?:[,;]? |;|\s*\n[^\d\n]*)\s*-?\d+,\d+(?![\d,]\d|,\d)", text
    ):
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)  # decimal commas
    lists = [_words(re.split(r"\.\.\.|…", found)[0]) for found in _LIST.findall(text)]
    lines = [line for line in text.splitlines() if _NUMBER.search(line)]
    words, remark = max(lists, key=len, default=[]), ""
    numbered = [found for line in lines if (found := _NUMBERED.search(line)) and _NUMBER.fullmatch(found[2])]
    places = [int(found[1]) for found in numbered]
    if len(words) < 2 and numbered and len(set(places)) == len(lines):
        words = [found[2] for found in numbered]
        return Got(_values(words), np.array(places), _slack(words))
    if len(words) > 1 and sum(len(each) == len(words) for each in lists) > 1:
        remark = "Of several lists in the text, the first of the longest was used."
    if len(words) < 2:
        words = [word for line in lines for word in _words(re.split(r"[:=]", line)[-1])] or words
    if not words:
        raise UsageError("What the app got holds no numbers. Give the line in which it prints the model's output.")
    return Got(_values(words), np.arange(len(words)), _slack(words), remark)


def _words(text: str) -> list[str]:
    return _NUMBER.findall(text)


def _values(words: list[str]) -> Array:
    return np.array([float(re.sub(r"(?i)(?<=[\d.])f$", "", word)) for word in words])


def _slack(words: list[str]) -> float:
    """Half of the last printed digit. Formats drop zeros at the end, so the longest fraction counts."""
    fractions = [len(found[1]) for word in words if (found := re.fullmatch(r"[-+]?\d*\.(\d+)f?", word))]
    is_short_form = all(re.fullmatch(r"[-+]?\d+(\.0*)?", word) for word in words) or any(
        "e" in w.lower() for w in words
    )
    return 0.0 if is_short_form or not fractions else 0.5 * 10.0 ** -max(fractions)
