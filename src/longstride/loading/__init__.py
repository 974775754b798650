"""From a model's name and the engine's options to packed programs that fit this machine's memory."""
