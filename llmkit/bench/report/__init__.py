"""Reads stored runs, and turns them into tables, comparisons and an HTML page."""
