"""`longstride bench`: how fast a model runs on this machine."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from longstride.cli import options
from longstride.cli.files import read_text
from longstride.cli.terminal import printable
from longstride.defaults import DEFAULT_MODEL

if TYPE_CHECKING:
    from longstride.benchmark.report import Report


@options.with_engine_options
def bench(
    engine: options.EngineArguments,
    model: options.Model = DEFAULT_MODEL,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    rounds: Annotated[int, Option(min=1, metavar="N", help="Each figure is a median over this many.")] = 5,
    depth: Annotated[
        int,
        Option(min=0, metavar="N", help="Measure prefill and decode after a context of this many tokens."),
    ] = 0,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="Measure the drafters on these. [default: a small built-in set]"),
    ] = None,
) -> None:
    """Measure prefill, decode, the memory-read limit, and the speed-up from each drafter."""
    from longstride.benchmark.report import measure
    from longstride.loading.options import EngineOptions
    from longstride.protocols.cases import read_cases

    engine_options = EngineOptions(**options.applying_adapter(engine))
    cases = read_cases(read_text(prompts), str(prompts)) if prompts else None
    report = measure(model, engine_options, rounds, depth, cases)
    print(json.dumps(report.as_json(), indent=2) if as_json else printable(_table(report)))


def _table(report: "Report") -> str:
    speeds = report.speeds
    figures = {
        "load": f"{report.load_seconds:.1f} s",
        "depth": f"{speeds.depth} tokens",
        "read limit": f"{speeds.read_limit_bytes_per_second / 1e9:.1f} GB/s",
        f"prefill, {speeds.prompt_tokens} tokens": f"{speeds.prefill_tokens_per_second:.1f} tokens/s",
        "plain decode": f"{speeds.decode_tokens_per_second:.1f} tokens/s",
        "  weights streamed at": f"{speeds.decode_share_of_read_limit:.0%} of the read limit",
        "  outside the forward call": f"{speeds.outside_forward_share:.1%} of a step, sampling with top-p",
    }
    if speeds.head_step_share is not None:
        figures["one step of the mtp head"] = f"{speeds.head_step_share:.1%} of a plain pass"
    return "\n".join(
        [
            f"{report.model}: {report.weights}, kv {report.kv}, "
            f"{report.weight_bytes / 1e9:.2f} GB read for each pass",
            f"{report.cpu}: {report.isa}, {report.threads} threads",
            *([f"Drafting with {report.draft}"] if report.draft else []),
            "",
            *(f"{name:<28}{value}" for name, value in figures.items()),
            "",
            f"One pass with {speeds.depth + speeds.prompt_tokens} tokens of context, in ms",
            f"{'rows':>4}{'total':>9}{'matmul':>9}{'attention':>11}{'other':>8}{'x 1 row':>9}",
            *(
                f"{cost.rows:>4}{cost.ms:>9.1f}{cost.matmul_ms:>9.1f}{cost.attention_ms:>11.1f}"
                f"{cost.other_ms:>8.1f}{cost.ratio:>9.2f}"
                for cost in speeds.passes
            ),
            *(_drafter_lines(report) if report.drafters else ()),
        ]
    )


def _drafter_lines(report: "Report") -> list[str]:
    return [
        "",
        f"Decoding {report.prompts} prompts, adding one drafter at a time",
        f"{'drafter':<14}{'speed-up':>9}{'tokens a step':>15}  answers",
        *(
            f"+ {gain.drafter:<12}{gain.speed_up:>8.2f}x{gain.tokens_per_step:>15.2f}  "
            + ("the same" if gain.same_answers else "CHANGED")
            for gain in report.drafters
        ),
    ]
