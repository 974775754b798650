"""`longstride batch`: answers a file of requests, and resumes where it was stopped."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from longstride.cli import options
from longstride.defaults import DEFAULT_MODEL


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
            help="JSON Lines of OpenAI Batch requests, or of objects with a prompt or messages; or a CSV. "
            "- is standard input.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="JSON Lines, with a record for each request.")
    ],
    template: Annotated[
        str | None,
        Option(metavar="TEXT", help="Makes each row's prompt from its columns, as in 'Summarise: {text}'."),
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
    from longstride.cli.batch_progress import BatchProgress
    from longstride.loading.options import EngineOptions

    job = Job(
        model=model,
        engine=EngineOptions(**engine),
        input=source,
        output=output,
        sampling=sampling,
        template=template,
        raw=raw,
        truncate=truncate,
    )
    with BatchProgress(str(output)) as progress:
        tally = run(job, progress)
    if tally.failed:
        raise Exit(1)
