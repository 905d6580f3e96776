"""Chat for every API: templates, tools, reasoning, and parsing of the reply."""
