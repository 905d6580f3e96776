"""Turns the images of a request into the engine's crops, and places them in its prompt."""
