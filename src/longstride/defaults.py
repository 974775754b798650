"""What the command line must know without loading the engine."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MAX_QUEUE = 256
DEFAULT_SEND_TIMEOUT = 60
DEFAULT_DISK_CACHE_SIZE = "10GB"
