"""A checkpoint's configuration, read so that every complaint names its key."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from .. import _json_files

# Where exporters put the settings before config.json had a place for them, and the method that each file implies.
OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_LAYOUT_KEYS = (["bits"], ["group_size"], ["sym"], ["checkpoint_format", "format"])


@dataclass(frozen=True)
class Settings:
    """A JSON object. A key that is null counts as missing, and a value that became a string is read all the same."""

    values: Mapping[str, Any]
    prefix: str  # of its keys in messages
    prefixes: Mapping[str, str] = field(default_factory=dict)  # of the keys that come from another object

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = json.dumps(self.values[key])[:200] if self.has(key) else "missing"
        raise ValueError(f"hotgemm: {self.prefixes.get(key, self.prefix)}{key} must be {expected}, but is {found}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def says(self, key: str, value: object) -> bool:
        return _spelling(self.values.get(key)) == _spelling(value)

    def under(self, other: Settings) -> Settings:
        """These settings, except where `other` has its own."""
        given = {key: value for key, value in other.values.items() if value is not None}
        return Settings({**self.values, **given}, self.prefix, {**self.prefixes, **dict.fromkeys(given, other.prefix)})

    def first(self, *keys: str) -> str:
        """Of several spellings of a key, the first that is present."""
        return next(filter(self.has, keys), keys[0])

    def choice(self, key: str, *choices: object, default: object = None) -> Any:
        value = self.values[key] if self.has(key) else default
        for choice in choices:
            if _spelling(value) == _spelling(choice):
                return choice
        return self.refuse(key, " or ".join(json.dumps(choice) for choice in choices))

    def flag(self, key: str, *, default: bool = False) -> bool:
        return bool(self.choice(key, True, False, default=default))

    def number(self, key: str, *, default: float | None = None, least: float = -math.inf) -> float:
        try:
            number = float(_spelling(self.values[key] if self.has(key) else default))
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or number < least:
            self.refuse(key, "a number" if least == -math.inf else f"a number from {least} up")
        return number

    def section(self, key: str) -> Settings:
        values = self.values[key] if self.has(key) else {}
        if not isinstance(values, dict):
            self.refuse(key, "an object")
        return Settings(values, f"{self.prefix}{key}.")

    def names(self, key: str) -> list[str]:
        names = self.values.get(key)
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.refuse(key, "a list of strings")
        return names


def of_model(folder: Path) -> Settings:
    path = folder / "config.json"
    return Settings(_json_files.read_object(path) if path.exists() else {}, f"{path}: ")


def of_quantization(model: Settings, folder: Path) -> Settings | None:
    """None for a checkpoint that does not say that it is quantized."""
    holders = [(model, "quantization_config"), (model, "compression_config")]
    holders.append((model.section("text_config"), "quantization_config"))
    found = next((holder.section(key) for holder, key in holders if holder.has(key)), None)
    if found is not None and found.has("quant_algo") and not found.has("quant_method"):  # from an older ModelOpt
        found = Settings({**found.values, "quant_method": "modelopt"}, found.prefix)
    for name, method in OLDER_FILES.items():
        if (path := folder / name).exists():
            older = Settings({"quant_method": method} | _json_files.read_object(path), f"{path}: ")
            found = older if found is None else _merged(found, older)
    return found


def _merged(newer: Settings, older: Settings) -> Settings:
    """Some exporters say which version of GPTQ they wrote in the older file alone."""
    if newer.has("quant_method") and not newer.says("quant_method", older.values["quant_method"]):
        return newer
    for spellings in _LAYOUT_KEYS:
        key, old_key = newer.first(*spellings), older.first(*spellings)
        if newer.has(key) and older.has(old_key) and not newer.says(key, older.values[old_key]):
            older.refuse(old_key, f"{json.dumps(newer.values[key])} like {newer.prefix}{key}")
    return Settings(older.values, newer.prefix, dict.fromkeys(older.values, older.prefix)).under(newer)


def _spelling(value: object) -> str:
    items = value if isinstance(value, list) else [value]
    return ",".join(str(item).strip().lower().replace("_", "-").removesuffix(".0") for item in items)
