"""JSON files in any encoding that an editor may have saved them in."""

import json
from pathlib import Path
from typing import Any


def read_object(path: Path) -> dict[str, Any]:
    return _parse(_text(path), path, first_line=1)


def read_objects(path: Path) -> list[dict[str, Any]]:
    """The objects of a JSON Lines file."""
    lines = enumerate(_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1)
    return [_parse(line, path, number) for number, line in lines if line.strip()]


def is_plain_utf8(path: Path) -> bool:
    """Whether a library that knows no other encoding, and no byte order mark, can read it."""
    return _text(path).encode() == path.read_bytes()


def _text(path: Path) -> str:
    if path.is_dir():
        raise ValueError(f"{path}: expected a JSON file, got a folder")
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")  # only ASCII keys and numbers matter


def _parse(text: str, path: Path, first_line: int) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError) as error:  # nesting or a number past Python's limits
        raise ValueError(f"{path}, line {first_line}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}, line {first_line}: expected a JSON object, got {type(value).__name__}")
    return value
