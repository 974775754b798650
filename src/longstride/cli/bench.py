"""`longstride bench`: how fast a model runs on this machine."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from longstride.cli import options
from longstride.cli.terminal import printable
from longstride.defaults import DEFAULT_MODEL

if TYPE_CHECKING:
    from longstride.benchmark import Report


@options.with_engine_options
def bench(
    engine: options.EngineArguments,
    model: options.Model = DEFAULT_MODEL,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    rounds: Annotated[int, Option(min=1, metavar="N", help="Each figure is a median over this many.")] = 5,
) -> None:
    """Measure prefill, decode, the cost of checking guesses, and the memory-read limit."""
    from longstride.benchmark import measure
    from longstride.engine.options import EngineOptions

    engine_options = EngineOptions(**engine)
    report = measure(model, engine_options, rounds)
    print(json.dumps(asdict(report), indent=2) if as_json else printable(_table(report)))


def _table(report: "Report") -> str:
    figures = {
        "load": f"{report.load_seconds:.1f} s",
        "read limit": f"{report.read_limit_bytes_per_second / 1e9:.1f} GB/s",
        f"prefill, {report.prompt_tokens} tokens": f"{report.prefill_tokens_per_second:.1f} tokens/s",
        "plain decode": f"{report.decode_tokens_per_second:.1f} tokens/s",
        "  weights streamed at": f"{report.decode_share_of_read_limit:.0%} of the read limit",
        "  outside the forward call": f"{report.outside_forward_share:.1%} of a step, sampling with top-p",
    }
    return "\n".join(
        [
            f"{report.model}: {report.weights}, {report.weight_bytes / 1e9:.2f} GB read for each pass",
            f"{report.cpu}: {report.isa}, {report.threads} threads",
            "",
            *(f"{name:<28}{value}" for name, value in figures.items()),
            "",
            f"One pass with {report.prompt_tokens} tokens of context, in ms",
            f"{'rows':>4}{'total':>9}{'matmul':>9}{'attention':>11}{'other':>8}{'x 1 row':>9}",
            *(
                f"{cost.rows:>4}{cost.ms:>9.1f}{cost.matmul_ms:>9.1f}{cost.attention_ms:>11.1f}"
                f"{cost.other_ms:>8.1f}{cost.ratio:>9.2f}"
                for cost in report.passes
            ),
        ]
    )
