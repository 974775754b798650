"""The caller's rows: the prompts that they hold, and the array in which they come back."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longstride.errors import RequestError
from longstride.generation.arguments import Settings
from longstride.generation.values import ArgumentTypeError, loaded_torch, plain, token_ids
from longstride.text import Tokenizer


@dataclass(frozen=True)
class Batch:
    prompts: list[list[int]]  # without padding
    rows: list[list[int]]  # as the caller gave them, once for each sample
    pad: int
    tensor: Any  # one of the caller's tensors, if there was one

    def followed_by(self, answers: Sequence[list[int]]) -> Any:
        """Returns each row with its answer, padded on the right."""
        rows = [row + answer for row, answer in zip(self.rows, answers, strict=True)]
        width = max(map(len, rows))
        return self.array([row + [self.pad] * (width - len(row)) for row in rows])

    def array(self, values: Sequence[Any]) -> Any:
        array = np.array(values, np.int64)
        return array if self.tensor is None else loaded_torch().as_tensor(array, device=self.tensor.device)


def read_batch(sources: Mapping[str, Any], mask: object, settings: Settings, tokenizer: Tokenizer) -> Batch:
    """Reads the prompts from `sources`, the arguments by name, of which one must hold them."""
    given = [name for name, value in sources.items() if value is not None]
    if len(given) != 1:
        found = f", not {' and '.join(given)}" if given else ""
        raise RequestError(f"Give either prompts or input_ids{found}.", "input_ids")
    name = given[0]
    items = _rows(sources[name], name)
    if any(isinstance(item, str) for item in items):
        if name == "input_ids":
            raise ArgumentTypeError("input_ids holds text. Give that as prompts.", name)
        if mask is not None:
            raise RequestError("attention_mask goes with token ids, not with text.", "attention_mask")
    rows = [tokenizer.encode(item) if isinstance(item, str) else token_ids(item, name) for item in items]
    _check_filled(rows, f"{name} is empty", name)

    if mask is not None:
        prompts = _unmasked(rows, _rows(mask, "attention_mask"))
        _check_filled(prompts, "attention_mask hides every token", "attention_mask")
    elif settings.pad_marks_padding:
        prompts = [
            row if isinstance(item, str) else _stripped(row, settings.pad)
            for item, row in zip(items, rows, strict=True)
        ]
        _check_filled(prompts, f"{name} holds only padding", name)
    else:
        prompts = rows
    samples = [row for row in rows for _ in range(settings.params.n)]
    return Batch(prompts, samples, settings.pad, _first_tensor(sources[name]))


def _rows(value: object, name: str) -> list[Any]:
    """Splits a value into rows, each a string or a list. A string or a flat list is a batch of one."""
    items = plain(value)
    if isinstance(items, str):
        return [items]
    if not isinstance(items, list):
        advice = (
            " Unpack a tokenizer's output, as in generate(**inputs)." if isinstance(items, Mapping) else ""
        )
        raise ArgumentTypeError(
            f"{name} must be a list, an array or a tensor, not {reprlib.repr(value)}.{advice}", name
        )
    items = [plain(item) for item in items]
    if any(isinstance(item, Mapping) for item in items):
        raise ArgumentTypeError(f"{name} holds messages. Apply the chat template, or use llm.chat().", name)
    return items if items and all(isinstance(item, list | str) for item in items) else [items]


def _check_filled(rows: list[list[int]], complaint: str, name: str) -> None:
    if [] in rows:
        raise RequestError(
            f"{complaint} in row {rows.index([])}." if len(rows) > 1 else f"{complaint}.", name
        )


def _unmasked(rows: list[list[int]], masks: list[Any]) -> list[list[int]]:
    name = "attention_mask"
    if len(masks) != len(rows):
        raise RequestError(f"{name} must have a row for each of {len(rows)} prompts, not {len(masks)}.", name)
    prompts = []
    for index, (row, mask) in enumerate(zip(rows, masks, strict=True)):
        if len(mask) != len(row):
            raise RequestError(f"Row {index} of {name} has {len(mask)} entries for {len(row)} tokens.", name)
        if any(plain(flag) not in (0, 1) for flag in mask):
            raise RequestError(f"Row {index} of {name} must hold only 0 and 1.", name)
        prompts.append([token for token, flag in zip(row, mask, strict=True) if flag])
    return prompts


def _stripped(row: list[int], pad: int) -> list[int]:
    kept = [place for place, token in enumerate(row) if token != pad]
    return row[kept[0] : kept[-1] + 1] if kept else []


def _first_tensor(value: object) -> Any:
    torch = loaded_torch()
    candidates = value if isinstance(value, list | tuple) else [value]
    return next((item for item in candidates if torch and isinstance(item, torch.Tensor)), None)
