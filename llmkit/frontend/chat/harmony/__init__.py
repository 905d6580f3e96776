"""Harmony, the chat format of gpt-oss.

A reply is a series of messages, each `<|start|>HEADER<|message|>BODY<|end|>`. The header says
whether the body is reasoning, an answer or a tool call, so one parser does the work of both
`--reasoning-parser` and `--tool-call-parser`.
"""
