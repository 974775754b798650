"""The step loop, and the thread that runs it."""
