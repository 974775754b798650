"""`longstride batch`: answers a file of requests, and resumes where it was stopped."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from longstride.cli import options
from longstride.defaults import DEFAULT_MODEL
from longstride.errors import OptionError


@options.with_engine_options
@options.with_sampling_options
def batch(
    *,
    engine: options.EngineArguments,
    sampling: options.SamplingArguments,
    model: options.Model = DEFAULT_MODEL,
    source: Annotated[
        Path,
        Option(
            "--input",
            "-i",
            metavar="FILE",
            help="JSON Lines of OpenAI Batch requests, or of objects with a prompt or messages; "
            "or a CSV or .xlsx table. - is standard input.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="JSON Lines, with a record for each request. [default: TABLE.records.jsonl]",
        ),
    ] = None,
    table: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A .csv or .xlsx file to write too: the input's columns, then the answer's."
        ),
    ] = None,
    template: Annotated[
        str | None,
        Option(metavar="TEXT", help="Makes each row's prompt from its columns, as in 'Summarise: {text}'."),
    ] = None,
    image_column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A column with the path of each row's picture. May be repeated."),
    ] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The system message of each request that has none.")
    ] = None,
    retry: Annotated[
        bool, Option("--retry", help="Answer again what failed or was cut short. --max-tokens may be raised.")
    ] = False,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The input's, as in cp1252. [default: UTF-8, -16 or -32]")
    ] = None,
    delimiter: Annotated[
        str | None, Option(metavar="CHARACTER|tab", help="Between the input's cells. [default: the header's]")
    ] = None,
    quotes: Annotated[
        bool | None,
        Option(
            "--quotes/--no-quotes",
            help="Whether a quote opens a quoted cell, or is plain text.",
            show_default=False,
        ),
    ] = None,
    sheet: Annotated[
        str | None,
        Option(metavar="NAME", help="The input's sheet. [default: the one with the template's columns]"),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue each prompt as it is, with no chat template.")
    ] = False,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut texts that are too long for an embedding model or a reranker.")
    ] = False,
) -> None:
    """Answer a file of requests. If stopped, the same command resumes.

    The sampling and constraint flags fill in what a request leaves out. Without a seed, each request has one
    of its own, which is the same in every run.
    """
    from longstride.batch.job import Job, run
    from longstride.batch.source import InputFile
    from longstride.cli.batch_progress import BatchProgress
    from longstride.loading.options import EngineOptions

    output = output or (table.with_suffix(".records.jsonl") if table and table.name else None)
    if output is None:
        raise OptionError("Give -o for the records, or --table for a spreadsheet too.")
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    job = Job(
        model=model,
        engine=EngineOptions(**engine),
        input=InputFile(source, encoding, delimiter, quotes, sheet),
        output=output,
        sampling=sampling,
        table=table,
        retry=retry,
        template=template,
        image_columns=image_column or (),
        system=system,
        raw=raw,
        truncate=truncate,
    )
    with BatchProgress(output, table) as progress:
        tally = run(job, progress)
    if tally.failed:
        raise Exit(1)
