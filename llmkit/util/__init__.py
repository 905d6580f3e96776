"""Helpers that know nothing of models, requests or HTTP."""
