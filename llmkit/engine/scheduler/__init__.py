"""Decides what each step computes, and applies its result. It has no clock and no I/O."""
