"""Turns JSON Schemas into grammars, for response formats and for tools' arguments.

`reading` takes a schema apart into `cases`, and decides what is closed, refused or relaxed. `values` writes
Lark for those cases. llguidance itself compiles only the schemas of single strings and numbers.
"""
