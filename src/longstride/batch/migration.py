"""Brings an output of format 1 up to format 2. Its records know the input only by a digest of its text."""

import hashlib
from collections.abc import Iterator
from typing import TextIO

from longstride.batch import records
from longstride.batch.identity import DIGITS, NO_SYSTEM, Identity, row_digest
from longstride.batch.output import Output
from longstride.batch.resuming import check_settings, different_job
from longstride.batch.source import Source
from longstride.errors import OptionError
from longstride.protocols.fields import Json


def migrate(output: Output, source: Source, identity: Identity, retry: bool) -> None:
    """Ties each record to its row, and changes nothing else. If one has no row, the file is left alone."""
    added = {name: identity[name] for name in ("input", "requests", "begun_in")}
    if identity.get("system") == NO_SYSTEM:  # which is what format 1 did
        added["system"] = NO_SYSTEM
    check_settings(output, {name: value for name, value in identity.items() if name not in added}, retry)
    if not source.text or output.text_digests.difference(_digests_of_starts(source.text)):
        raise different_job(output, "the input has changed")

    def migrated() -> Iterator[Json]:
        left = output.tally.done
        for index, item in enumerate(source.items()):
            if record := output.record(index):
                if record.get("line") != item.line:
                    break
                row = record.get("row", row_digest(item))
                yield {**record, records.VERSION_KEY: 2, "job": record["job"] | added, "row": row}
                left -= 1
        if left:
            raise OptionError(
                f"{output.name} has records of rows that {source.name} does not hold: an earlier release may "
                "have misread a title or a quote. They are left as they are. Choose another output."
            )

    output.rewrite(migrated())


def _digests_of_starts(text: TextIO) -> Iterator[str]:
    """Yields the text's digest before and after each line end, since rows may have been added."""
    text.seek(0)
    digest = hashlib.sha256()
    for line in text:
        for part in (line.removesuffix("\n"), "\n"):
            digest.update(part.encode(errors="surrogatepass"))
            yield digest.hexdigest()[:DIGITS]
