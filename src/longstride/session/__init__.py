"""The one front door. The Python API, the server, batch jobs and the commands all ask through it.

A `Query` goes in (`query`), becomes the engine's requests (`prompt`), and comes back as events (`events`),
which `answer` parses from the tokens. `session` joins those to a running engine.
"""
