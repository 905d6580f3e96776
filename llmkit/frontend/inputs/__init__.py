"""Turns prompts and sampling parameters into the checked inputs of engine requests."""
