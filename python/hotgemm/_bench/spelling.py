"""Sizes, shapes, dtypes, layouts and formats as people type them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, get_args

from .._quantized.formats import Format
from .case import DTYPES, LAYOUTS
from .experts_case import ROUTINGS
from .measure import PROTOCOLS

_T = TypeVar("_T")

_LIST_SEPARATOR = r"[,;\s]+"
_TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
_THOUSANDS_COMMA = r"(?<=\d),(?=\d{3}(?!\d))"
_DTYPE_SYNONYMS = {
    **dict.fromkeys(["float16", "f16", "half"], "fp16"),
    **dict.fromkeys(["float32", "f32", "float"], "fp32"),
    "bfloat16": "bf16",
}


def size(text: str) -> int:
    """`4096`, `4,096`, `4_096` or `4k`."""
    match = re.fullmatch(r"([1-9][0-9_]{0,20})(k?)", re.sub(_THOUSANDS_COMMA, "", text.strip().lower()))
    if not match:
        raise ValueError(f"expected a positive whole number, got {text!r}")
    value = int(match[1].replace("_", "")) * (1024 if match[2] else 1)
    if value >= 2**31:
        raise ValueError(f"expected a size below 2^31, got {text}")
    return value


def stored_size(value: object, name: str) -> int:
    """A size from a JSON file, where it may have become `"4096"` or `4096.0`."""
    try:
        return size(str(value).removesuffix(".0"))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def sizes(texts: Iterable[str]) -> list[int]:
    """`1,16,256`. A comma always separates here, so `1,024` is refused for its `024`."""
    return list(dict.fromkeys(size(word) for word in _words(texts)))


def sides(words: Sequence[str]) -> list[int]:
    """`16 4096 14336`, `16x4096x14336` or `16,4096,14336`."""
    pieces = re.sub(_TIMES, " ", " ".join(words)).split()
    return [size(piece.strip(",")) for piece in (pieces if len(pieces) > 1 else _words(pieces))]


def is_shape(text: str) -> bool:
    """Whether this is, or is a piece of, a list of shapes and not a file's name."""
    return re.fullmatch(rf"(?:[-\d_kK]|{_TIMES}|[,;\s])+", text) is not None


def shapes(text: str) -> list[tuple[int, ...]]:
    """`4096x14336`, `16x4096x14336` or `4,096 x 14,336`, or several in a list."""
    found = []
    for word in re.sub(rf"\s*{_TIMES}\s*", "x", text).replace(";", " ").split():
        listed = _words([word])
        for shape in listed if all("x" in piece for piece in listed) else [word.strip(",")]:
            if shape.count("x") not in (1, 2):
                raise ValueError(
                    f"expected a shape such as 4096x14336 (NxK) or 16x4096x14336 (MxNxK), got {shape!r}; "
                    "several values of M are written --m 1,16,256"
                )
            try:
                found.append(tuple(size(side) for side in shape.split("x")))
            except ValueError as error:
                raise ValueError(f"in the shape {shape}: {error}") from None
    return found


def experts(text: str) -> tuple[int, int, int, int]:
    """`128x8x2048x768`: the experts, how many a token chooses, and the hidden and intermediate sizes."""
    if len(found := sides([text])) != 4:
        raise ValueError(
            f"--experts expects four sizes, ExKxHxI with K for top-k, such as 128x8x2048x768, got {text!r}"
        )
    count, top_k, hidden, intermediate = found
    return count, top_k, hidden, intermediate


def expert_layers(texts: Iterable[str]) -> list[tuple[int, int, int, int]]:
    """One layer in each text, or several in a list such as `8x2x4096x14336,128x8x2048x768`."""
    found = []
    for text in texts:
        words = _words([text])
        is_list = len(words) > 1 and all(len(re.findall(_TIMES, word)) == 3 for word in words)
        found += [experts(word) for word in (words if is_list else [text])]
    return found


def routing(text: str) -> str:
    return _one_of(ROUTINGS, "routing", text)


def routings(texts: Iterable[str]) -> list[str]:
    return _several(routing, ROUTINGS, texts)


def protocol(text: str) -> str:
    if (name := text.strip().lower()) not in PROTOCOLS:
        raise ValueError(f"--protocol expects {' or '.join(PROTOCOLS)}, got {text!r}")
    return name


def protocols(texts: Iterable[str]) -> list[str]:
    return _several(protocol, PROTOCOLS, texts)


def dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    name = _DTYPE_SYNONYMS.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"expected a dtype out of {', '.join(DTYPES)}, got {text!r}")
    return name


def dtypes(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(dtype(word) for word in _words(texts)))


def layout(text: str) -> str:
    return _one_of(LAYOUTS, "layout", text)


def layouts(texts: Iterable[str]) -> list[str]:
    return _several(layout, LAYOUTS, texts)


def weight_format(text: str) -> Format | None:
    """None for a dense weight."""
    known: dict[str, Format | None] = {"dense": None} | {name: name for name in get_args(Format)}
    if (name := text.strip().lower().replace("-", "_")) not in known:
        raise ValueError(f"expected a format out of {', '.join(known)}, got {text!r}")
    return known[name]


def weight_formats(texts: Iterable[str]) -> list[Format | None]:
    return _several(weight_format, get_args(Format), texts)


def _one_of(names: Sequence[str], kind: str, text: str) -> str:
    if (name := text.strip().lower()) not in names:
        raise ValueError(f"expected a {kind} out of {', '.join(names)}, got {text!r}")
    return name


def _several(read: Callable[[str], _T], every: Iterable[_T], texts: Iterable[str]) -> list[_T]:
    """A list without repeats, in which the word `all` stands for `every`."""
    found = (each for word in _words(texts) for each in (every if word.lower() == "all" else [read(word)]))
    return list(dict.fromkeys(found))


def _words(texts: Iterable[str]) -> list[str]:
    return [word for text in texts for word in re.split(_LIST_SEPARATOR, text) if word]
