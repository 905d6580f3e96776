"""The wire formats of APIs, and their translation to and from the frontend: one folder an API."""
