"""Speculative decoding: drafters guess tokens, and the planner chooses those that are worth checking."""
