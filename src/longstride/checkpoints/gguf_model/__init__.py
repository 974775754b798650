"""Reads GGUF, and presents it as the transformers checkpoint that it was converted from."""
