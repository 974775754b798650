"""What one request may ask for, and what all of them may hold together."""

BODY_BYTES = 4 << 20  # apart from its pictures: about a million tokens of English
BODY_BYTES_WITH_PICTURES = 64 << 20
NESTING = 64
CHOICES = 128  # n, times the number of prompts
ENCODER_INPUTS = 2048  # texts to embed or documents to rank, as at OpenAI
TOP_LOGPROBS = 20
STOP_STRINGS = 32
STOP_CHARACTERS = 256
STOP_TOKENS = 64
TOOLS = 256
TOOL_NAME_CHARACTERS = 128
SALT_CHARACTERS = 256  # a salt lives in the cache as long as its pages do
STORE_BYTES = 128 << 20  # of stored responses
HISTORY_BYTES = 4 * BODY_BYTES  # that one request may bring in from them, apart from pictures
SAMPLED_PROMPT_TOKENS = 1 << 23  # n, times the prompts' tokens: 128 samples of 65,536
# Tokens and their alternatives. lm-eval's batch of 64 prompts of 2,048 tokens, with 10 each, is 1.4 million.
REPLY_ENTRIES = 1 << 21

# For all requests together. A small body or reply is taken even when these have been reached.
ALL_BODIES_BYTES = 128 << 20
SMALL_BODY_BYTES = 64 << 10
ALL_REPLIES_ENTRIES = 3 << 20
SMALL_REPLY_ENTRIES = 1 << 13
CONNECTIONS = 2048

SILENCE_SECONDS = 30.0  # in the middle of a body
TRANSFER_SECONDS = 600.0  # for a whole body or unstreamed reply
# For a request's headers: longer than clients and proxies keep a connection, so that they close it first.
IDLE_SECONDS = 75
