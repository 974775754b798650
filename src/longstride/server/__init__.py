"""The HTTP server: one file per protocol, over one async streaming interface.

A protocol turns a body into a `Query` and events into a reply. A `Backend` turns a query into events.
Only `local/` imports the engine.
"""
