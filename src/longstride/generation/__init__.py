"""`LLM.generate`: transformers' calling convention, translated to and from the engine's."""
