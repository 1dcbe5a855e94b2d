"""The numbers that an app got, from an array file or from text that was copied out of a log."""

import os
import re
from collections.abc import Iterator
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
_DIGITS = r"(?i:(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+|%)?f?|nan|inf(?:inity)?)(?!\w))"
_DECIMAL = r"(?<![\w.])[-+]?\d*\.\d+(?:[eE][-+]?\d+|%)?f?"
_NUMBER, _FRACTION = re.compile(_DIGITS), re.compile(_DECIMAL)
_LIST = re.compile(r"(?i)[\[{(](?:[-+\d\s.,;\[\]{}()e…%]|nan|inf(?:inity)?|(?<=\d)f)+")
_OTHER_NUMBERS = re.compile(
    r"""(?mx) \d{4}[-/]\d\d[-/]\d\d T? (?:\d\d:\d\d:\d\d[.\d]*Z?)?     # a date
    | \b\d\d?:\d\d:\d\d (?:[.,]\d+)? (?:\ \S+\ [\w.-]+\[\d+\]:)?      # a time, with syslog's host and process
    | ^\[\ *\d+\.\d{6}\](?=\ *[A-Za-z]) | ^[VDIWE]\ \(\d+\)           # the time since boot
    | \.[a-z]{1,5}(?::\d+)+(?![.\d]|,\d)                              # a line of the source
    | \b(?i:pid|tid|thread|line|frame)[ :=#-]{0,2}\d+(?![.\d])
    | (?<![\w.])\d[\d.]{0,20}\ ?(?i:[mµun]?s|sec|seconds|fps|bytes)\b
    | (?i:shape|size|dims)[ :=(]{0,3}[\[(][\d, ]*[\])]
    | Array\(\d+\) | (?<=[\w\]])\[0\](?=\[\d)                         # a length, and the index of the batch
    """
)
_SHAPE = re.compile(r"(?<![\[\w])[\[(]\ ?1(?:(?:,\ ?|\ +)[1-9]\d*){1,4}[\])]")
_NUMBERED = (
    rf"(?<![\w.])(?P<place>\d{{1,9}})[\])]?\s*(?:[:=]|->)[ \t]*(?P<value>{_DIGITS})(?![ ,;\t]*[-+]?\d*\.\d)",
    rf"\((?P<place>\d{{1,9}}), ?(?P<value>{_DECIMAL})\)",
    rf"^(?P<place>\d{{1,9}})[ \t]+(?P<value>{_DECIMAL})[ \t]*$",
    rf"^(?P<value>{_DECIMAL}): (?P<place>\d{{1,9}})[ :](?=[A-Za-z])",  # the official label_image
)
_DEPTHS = dict.fromkeys("[{(", 1) | dict.fromkeys("]})", -1)
_FEWEST_DECIMALS = 2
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
    may_be_the_largest: bool = False
    """They fall, and are in no list, as when an app prints its best classes."""

    def count_with_digits(self, digits: int) -> int:
        """How many were printed with at least so many significant digits."""
        return int(np.count_nonzero(~(np.abs(self.values) < 2 * self.slack * 10 ** (digits - 1))))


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
    text = _without_other_numbers(raw)
    lists = [words for words in map(_words, _lists(text)) if len(words) > 1]
    longest = max(lists, key=len, default=[])
    numbered = _numbered(text)
    is_list_of_pairs = len(longest) == 2 * len(numbered) > 2
    if numbered and (len(numbered) >= len(longest) or is_list_of_pairs):
        words = list(numbered.values())
        return Got(_values(words), np.array(list(numbered)), _slack(words))
    if longest:
        has_rival = sum(len(each) == len(longest) for each in lists) > 1
        remark = "Of several lists in the text, the first of the longest was used." if has_rival else ""
        return Got(_values(longest), np.arange(len(longest)), _slack(longest), remark)
    if not (words := _loose(text)):
        raise UsageError("What the app got holds no numbers. Give the line in which it prints the model's output.")
    values = _values(words)
    return Got(values, np.arange(len(words)), _slack(words), may_be_the_largest=bool((values[1:] <= values[:-1]).all()))


def _without_other_numbers(raw: str) -> str:
    text = _OTHER_NUMBERS.sub(" ", cleaned(raw).replace("\u2212", "-"))
    text = re.sub(r"\bnp\.\w+\(([^()]*)\)", r"\1", text)  # NumPy 2 prints np.float32(0.5)
    rest = _SHAPE.sub(" ", text)
    if _FRACTION.search(rest) or any(len(_words(each)) > 1 for each in _lists(rest)):
        text = rest
    has_decimal_commas = re.search(r"\d,\d+(?:[,;]? |;|\s*\n[^\d\n]*)\s*-?\d+,\d+(?![\d,]\d|,\d)", text)
    if has_decimal_commas and not re.search(r"\d\.\d", text):
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    return text


def _lists(text: str) -> Iterator[str]:
    """Each up to its closing bracket, or to the dots that stand for its middle."""
    for run in _LIST.findall(text):
        depth = start = 0
        for bracket in re.finditer(r"[\[\]{}()]", run):
            start = start if depth else bracket.start()
            depth = max(depth + _DEPTHS[bracket[0]], 0)
            if not depth:
                yield re.split(r"\.\.\.|…", run[start : bracket.end()])[0]
        if depth:
            yield re.split(r"\.\.\.|…", run[start:])[0]


def _numbered(text: str) -> dict[int, str]:
    """The words by their places in the output. Of several runs, the first counts."""
    pairs = max((list(re.finditer(pattern, text, re.MULTILINE)) for pattern in _NUMBERED), key=len)
    if len(pairs) == 1 and len(_words(text)) > 2:
        return {}
    found: dict[int, str] = {}
    for pair in pairs:
        if (place := int(pair["place"])) in found:
            break
        found[place] = pair["value"]
    count_lines = len(found) > 1 and list(found) == list(range(1, len(found) + 1)) and "]" not in pairs[0][0]
    return {} if len(found) == 1 < len(pairs) else {place - int(count_lines): word for place, word in found.items()}


def _loose(text: str) -> list[str]:
    """Those after each line's label. Beside fractions, a whole number in a sentence counts something else."""
    words, has_fractions = [], _FRACTION.search(text)
    for line in text.splitlines():
        labelled = re.findall(rf"[:=]\s*({_DECIMAL})", line)
        if len(labelled) > 1:
            words += labelled
        elif leading := re.match(rf"\s*({_DECIMAL}): *[A-Za-z]", line):
            words.append(leading[1])
        elif not has_fractions or _FRACTION.search(line) or not re.search("[A-Za-z]", _NUMBER.sub("", line)):
            words += _words(re.split(r"[:=]", line)[-1])
    return words


def _words(text: str) -> list[str]:
    return _NUMBER.findall(text)


def _values(words: list[str]) -> Array:
    return np.array([float(re.sub(r"(?i)(?<=[\d.])f$", "", word).replace("%", "e-2")) for word in words])


def _slack(words: list[str]) -> float:
    """Half of the last printed digit. Formats drop zeros at the end, so the longest fraction counts."""
    fractions = [found for word in words if (found := re.fullmatch(r"[-+]?\d*\.(\d+)f?(%?)", word))]
    decimals = [len(found[1]) + (2 if found[2] else 0) for found in fractions]
    if decimals and not _values(words).any():
        return 0.5 * 10.0 ** -max(*decimals, _FEWEST_DECIMALS)
    is_short_form = all(re.fullmatch(r"[-+]?\d+(\.0*)?", word) for word in words)
    has_exponent = any("e" in word.lower() for word in words)
    return 0.0 if is_short_form or has_exponent or not decimals else 0.5 * 10.0 ** -max(decimals)
