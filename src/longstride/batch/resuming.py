"""Decides whether a job may add to the records that it finds."""

from collections.abc import Callable
from itertools import islice

from longstride.batch import pictures
from longstride.batch.identity import Identity, InputDigest, differences, row_digest
from longstride.batch.output import Output
from longstride.batch.source import Source
from longstride.errors import OptionError


def check_settings(output: Output, identity: Identity, retry: bool) -> None:
    if output.job is not None and (changes := differences(output.job, identity, retry)):
        raise different_job(output, ", and ".join(changes))


def check_input(
    output: Output, source: Source, total: int, retry: bool, encoder: Callable[[], str | None]
) -> None:
    """Refuses an input that has changed, but for rows at its end. For a retry, failed rows may be mended."""
    if output.last_index >= total:
        raise different_job(output, f"the input has changed, and {source.name} does not hold all of its rows")
    known = max(output.inputs, default=(0, ""))[0]
    digest, is_mended = InputDigest(), False
    for index, item in enumerate(islice(source.items(), known)):
        digest.add(item)
        if (record := output.record(index)) and record.get("row") != row_digest(item):
            if not (retry and record.get("error")):
                advice = " (--retry answers a mended row again)" if record.get("error") else ""
                raise different_job(output, f"the input has changed on line {item.line}{advice}")
            is_mended = True
        elif record and (change := pictures.change(record, item, source.template, encoder)):
            raise different_job(output, change)
    if total < known or (known and not is_mended and (known, str(digest)) not in output.inputs):
        raise different_job(output, "the input has changed")


def different_job(output: Output, cause: str) -> OptionError:
    return OptionError(
        f"{output.name} was begun by a different job: {cause}. "
        "Undo that to resume it, or choose another output, or delete this one to start afresh."
    )
