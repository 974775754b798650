"""The sources of guesses: one protocol, and one file for each drafter."""
