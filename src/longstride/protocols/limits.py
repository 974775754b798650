"""What one request may ask for. Each limit is checked before the request reaches the engine."""

BODY_BYTES = 4 << 20  # about a million tokens of English
NESTING = 64
CHOICES = 128  # n, times the number of prompts
TOP_LOGPROBS = 20
STOP_STRINGS = 32
STOP_CHARACTERS = 256
STOP_TOKENS = 64
TOOLS = 256
TOOL_NAME_CHARACTERS = 128
SALT_CHARACTERS = 256  # a salt lives in the cache as long as its pages do
STORE_BYTES = 128 << 20  # of stored responses
HISTORY_BYTES = 4 * BODY_BYTES  # that one request may bring in from them
