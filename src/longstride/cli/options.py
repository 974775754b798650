"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(help="A Hugging Face id or a folder.")]
Weights = Annotated[
    str, Option(metavar="auto|q8|q4|bf16", help="The weight format. auto quantises a float checkpoint to q8.")
]
Threads = Annotated[int | None, Option(metavar="N", help="[default: one for each usable core]")]
Context = Annotated[
    int | None, Option(metavar="N", help="The most tokens in a prompt and its answer. [default: the model's]")
]
CacheMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE", help="The most that the KV cache may grow to, as in 2GB. [default: from free memory]"
    ),
]
Drafters = Annotated[
    str, Option(metavar="auto|none|NAME,...", help="The sources of guesses: lookup, grammar.")
]
