"""The offline job: a file of requests in, a file of the server's replies out, resumable at any point.

`source` reads items, `requests` puts each to the server's backend, `output` keeps the records, and `table`
writes them as a spreadsheet. The output is the only state: each of its records says which job it belongs to,
in the terms of `identity`. `job` joins them, for the command and for `rows`, which is the Python API.
"""
