"""`longstride top`: a live dashboard of a running server."""

import sys
from typing import Annotated

from typer import Argument, Exit

from longstride.cli import options
from longstride.cli.terminal import takes_styles
from longstride.errors import OptionError


def top(
    url: Annotated[str, Argument(help="The server's address.")] = "http://127.0.0.1:8000",
    api_key: options.ServersKey = None,
) -> None:
    """Watch a running server: speed, latency, requests, cache and drafters."""
    from longstride.cli.dashboard.source import Source

    source = Source(url, api_key)
    if not (sys.stdin.isatty() and takes_styles(sys.stdout) and sys.stderr.isatty()):
        raise OptionError(f"top needs a terminal. A script can read {source.address}/metrics.")

    from longstride.cli.dashboard.app import Dashboard

    dashboard = Dashboard(source)
    dashboard.run(mouse=False)  # which leaves selecting text to the terminal
    raise Exit(dashboard.return_code or 0)
