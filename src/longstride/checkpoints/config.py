"""Typed, validated access to a checkpoint's settings."""

import json
import reprlib
import sys
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar, overload

from longstride.errors import ModelError

_T = TypeVar("_T")

# Sizes and token ids cross into native code as int32.
_LARGEST_INTEGER = 2**31 - 1


class _Default(Enum):
    REQUIRED = auto()


class Config:
    """A JSON object whose getters raise a ModelError naming the file and key. A null counts as absent."""

    def __init__(self, values: Mapping[str, object], source: str, *, prefix: str = "") -> None:
        self.source = source
        self._stated = dict(values)
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object, not {reprlib.repr(values)}.")
        return cls(values, str(path))

    @classmethod
    def read_optional(cls, path: Path) -> "Config":
        """Reads a file that a model may lack, in which case every setting takes its default."""
        return cls.read(path) if path.exists() else cls({}, str(path))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def is_null(self, key: str) -> bool:
        """Whether the key is there as a null, for the rare setting where that differs from its absence."""
        return key in self._stated and key not in self

    def get(self, key: str) -> object:
        """Returns a key's value unchecked, or None."""
        return self._values.get(key)

    @overload
    def integer(self, key: str, default: int = ..., *, minimum: int = 1) -> int: ...
    @overload
    def integer(self, key: str, default: None, *, minimum: int = 1) -> int | None: ...
    def integer(
        self, key: str, default: int | _Default | None = _Default.REQUIRED, *, minimum: int = 1
    ) -> int | None:
        if key not in self:
            return self._fall_back(key, default)
        return self._as_integer(key, self.get(key), minimum)

    def integers(self, key: str, *, minimum: int = 0) -> list[int]:
        """Reads one integer or a list of them, as token ids are written; empty if absent."""
        value = self._values.get(key, [])
        items = value if isinstance(value, list) else [value]
        return [self._as_integer(key, item, minimum) for item in items]

    @overload
    def number(self, key: str, default: float = ..., *, minimum: float | None = None) -> float: ...
    @overload
    def number(self, key: str, default: None, *, minimum: float | None = None) -> float | None: ...
    def number(
        self, key: str, default: float | _Default | None = _Default.REQUIRED, *, minimum: float | None = None
    ) -> float | None:
        """Reads a finite number: at least `minimum` if that is given, otherwise above zero."""
        if key not in self:
            return self._fall_back(key, default)
        return self._as_number(key, self.get(key), minimum)

    def numbers(self, key: str, count: int) -> list[float] | None:
        """Reads exactly `count` finite numbers above zero, or None if absent."""
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, list) and len(value) == count:
            return [self._as_number(key, item, None) for item in value]
        raise self._invalid(key, f"a list of {count} numbers", value)

    @overload
    def flag(self, key: str, default: bool) -> bool: ...
    @overload
    def flag(self, key: str, default: None) -> bool | None: ...
    def flag(self, key: str, default: bool | None) -> bool | None:
        value = self._values.get(key, default)
        if value is None or isinstance(value, bool):
            return value
        raise self._invalid(key, "true or false", value)

    @overload
    def text(self, key: str, default: str = ...) -> str: ...
    @overload
    def text(self, key: str, default: None) -> str | None: ...
    def text(self, key: str, default: str | _Default | None = _Default.REQUIRED) -> str | None:
        if key not in self:
            return self._fall_back(key, default)
        value = self.get(key)
        if isinstance(value, str):
            return value
        raise self._invalid(key, "a string", value)

    def texts(self, key: str) -> list[str] | None:
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return list(value)
        raise self._invalid(key, "a list of strings", value)

    def section(self, key: str) -> "Config":
        """Reads a nested object, which is empty if absent."""
        value = self._values.get(key, {})
        if isinstance(value, Mapping):
            return Config(value, self.source, prefix=f"{self._prefix}{key}.")
        raise self._invalid(key, "an object", value)

    def with_defaults(self, **defaults: object) -> "Config":
        """Returns a copy that has these values for the keys that it lacks."""
        return self.with_values(**{key: value for key, value in defaults.items() if key not in self})

    def with_values(self, **values: object) -> "Config":
        return Config(self._stated | values, self.source, prefix=self._prefix)

    def under(self, prefix: str) -> "Config":
        """Reads a section of a flat file: the keys that start with `prefix`, without it."""
        values = {key[len(prefix) :]: value for key, value in self._values.items() if key.startswith(prefix)}
        return Config(values, self.source, prefix=self._prefix + prefix)

    def _as_integer(self, key: str, value: object, minimum: int) -> int:
        # Some exporters write whole numbers as 4096.0.
        if (
            isinstance(value, int | float)
            and not isinstance(value, bool)
            and minimum <= value <= _LARGEST_INTEGER
            and value == int(value)
        ):
            return int(value)
        raise self._invalid(key, f"an integer from {minimum} to {_LARGEST_INTEGER}", value)

    def _as_number(self, key: str, value: object, minimum: float | None) -> float:
        if (
            isinstance(value, int | float)
            and not isinstance(value, bool)
            and abs(value) <= sys.float_info.max  # isfinite would overflow on a huge int
            and (value > 0 if minimum is None else value >= minimum)
        ):
            return float(value)
        bound = "above 0" if minimum is None else f"of at least {minimum}"
        raise self._invalid(key, f"a finite number {bound}", value)

    def _fall_back(self, key: str, default: _T | _Default) -> _T:
        if isinstance(default, _Default):
            raise ModelError(f"{self.source}: '{self._prefix}{key}' is missing.")
        return default

    def _invalid(self, key: str, expected: str, value: object) -> ModelError:
        found = reprlib.repr(value)
        return ModelError(f"{self.source}: '{self._prefix}{key}' must be {expected}, not {found}.")
