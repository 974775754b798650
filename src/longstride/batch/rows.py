"""A batch job from Python: dicts in, dicts out."""

import asyncio
import json
import os
import reprlib
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from longstride.batch.job import Job, run
from longstride.batch.json_items import json_item
from longstride.batch.observer import Observer
from longstride.batch.table_items import cell_text
from longstride.defaults import DEFAULT_MODEL
from longstride.errors import LongstrideError, RequestError
from longstride.loading.options import EngineOptions

# The sampling parameters that a job takes, which are the command's flags.
_SAMPLING = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("json_schema", "regex", "choice", "grammar"),
)


def answer_rows(
    rows: Iterable[Mapping[Any, Any]],
    template: str | None = None,
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    image_column: str | Sequence[str] = (),
    system: str | None = None,
    raw: bool = False,
    truncate: bool = False,
    output: str | os.PathLike[str] | None = None,
    table: str | os.PathLike[str] | None = None,
    retry: bool = False,
    **options: Any,
) -> list[dict[Any, Any]]:
    """Answers each row, as `longstride batch` does, and returns the rows with the table's columns added.

    Args:
        rows: Dicts, such as `frame.to_dict("records")` gives. They are iterated once, and not changed.
        template: Makes a row's prompt, as in "Summarise: {text}". Without it, a row has a prompt or messages.
        image_column: The key, or keys, under which each row has the path of its picture.
        system: The system message of each row that has none.
        raw: Whether to continue each prompt as it is, with no chat template.
        truncate: Whether to cut texts that are too long for an embedding model.
        output: A file for the records, from which the same call resumes. By default none is kept.
        table: A .csv or .xlsx file to write too.
        retry: Whether to answer again what failed or was cut short in `output`.
        options: `LLM`'s engine options, and max_tokens, temperature, top_k, top_p, min_p, seed, stop, regex,
            choice, grammar or json_schema, which may be a pydantic class.
    """
    given = {name: options.pop(name) for name in _SAMPLING if name in options}
    if unknown := options.keys() - {field.name for field in fields(EngineOptions)}:
        raise TypeError(f"answer_rows() got an unexpected keyword argument {min(unknown)!r}")
    results = []
    for row in rows:
        if not isinstance(row, Mapping):
            raise RequestError(
                f'A row must be a dict, not {reprlib.repr(row)}. Of a DataFrame, give to_dict("records").'
            )
        results.append(dict(row))
    if not results:
        return []
    with tempfile.TemporaryDirectory() as folder:
        job = Job(
            model=os.fspath(model),
            engine=EngineOptions(**options),
            input=(json_item(number, _as_json(row)) for number, row in enumerate(results, 1)),
            output=Path(output or Path(folder, "records.jsonl")),
            table=Path(table) if table else None,
            sampling={name: value for name, value in given.items() if value is not None},
            template=template,
            image_columns=[image_column] if isinstance(image_column, str) else image_column,
            system=system,
            raw=raw,
            truncate=truncate,
            retry=retry,
        )
        _run_anywhere(job, lambda index, answer: results[index].update(answer))
    return results


class _Stoppable(Observer):
    is_stopped = False

    def advanced(self, tokens: int) -> None:
        if self.is_stopped:
            raise LongstrideError("The job was interrupted.")


def _run_anywhere(job: Job, collect: Callable[[int, dict[str, Any]], None]) -> None:
    """A job runs an event loop. Where one runs already, as in a notebook, it needs a thread of its own."""
    observer, in_loop = _Stoppable(), False
    with suppress(RuntimeError):
        in_loop = asyncio.get_running_loop().is_running()
    if not in_loop:
        run(job, observer, collect)
        return
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(run, job, observer, collect).result()
        finally:
            observer.is_stopped = True


def _as_json(row: dict[Any, Any]) -> str:
    return json.dumps({str(name): value for name, value in row.items()}, default=_plain)


def _plain(value: Any) -> object:
    """Returns what stands in JSON for a value of NumPy's or pandas's, a date or the like."""
    if str(value) in ("NaT", "<NA>"):
        return None
    return value.tolist() if hasattr(value, "tolist") else cell_text(value)
