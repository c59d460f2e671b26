"""A table of regular expressions over the names of layers. A config may have one for each of thousands of layers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .settings import Settings

# A pattern that only spells out a name: words and dots, perhaps between anchors or after ".*".
_SPELLED_OUT = re.compile(r"\^?(?P<floats>\.\*)?(?P<name>(?:\w|\\?\.)+)(?:\$|\.\*)?")

_Spans = tuple[tuple[int, int], ...]


class Patterns:
    """Finds the first pattern that matches the start of a name.

    Patterns that spell out a name are indexed by where their words lie and what they are, so a search tries few of
    them however many there are.
    """

    def __init__(self, settings: Settings, key: str, patterns: Iterable[str]) -> None:
        self._compiled: list[re.Pattern[str]] = []
        self._general: list[int] = []
        self._spelled_out: dict[tuple[bool, _Spans], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, pattern in enumerate(patterns):
            try:
                self._compiled.append(re.compile(pattern))
            except (re.error, OverflowError, RecursionError) as error:
                settings.refuse(key, f"made of regular expressions ({pattern[:200]!r}: {error})")
            if parts := _SPELLED_OUT.fullmatch(pattern):
                name = parts["name"].replace("\\", "")
                spans = tuple(word.span() for word in re.finditer(r"\w+", name))
                self._spelled_out[bool(parts["floats"]), spans][_words(name, spans)].append(index)
            else:
                self._general.append(index)

    def first(self, name: str) -> int | None:
        return next((index for index in sorted(self._candidates(name)) if self._compiled[index].match(name)), None)

    def _candidates(self, name: str) -> Iterator[int]:
        yield from self._general
        for (floats, spans), by_words in self._spelled_out.items():
            length = spans[-1][1] if spans else 0
            for start in range(len(name) - length + 1 if floats else 1):
                yield from by_words.get(_words(name[start:], spans), ())


def _words(name: str, spans: _Spans) -> str:
    return "".join(name[start:end] for start, end in spans)
