"""Speculative decoding: drafters guess tokens, and the planner chooses the guesses that are worth checking."""
