"""Anthropic's Messages API, as a translation to and from the frontend's chat."""
