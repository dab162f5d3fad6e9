"""Which tokens an answer may go on with, under a JSON schema or tools.

A schema is checked (`schema`), reduced to the values that it allows (`values`), and written as rules (`json_rules`).
All that runs in the sandbox (`translation`). `shaping` adds the rules for calls, and `grammar` compiles them.
"""
