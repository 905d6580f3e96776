"""Accepts and limits HTTP connections, below the ASGI application."""
