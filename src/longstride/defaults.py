"""What the command line must know without loading the engine."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
