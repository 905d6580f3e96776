"""Reads PEFT's LoRA adapters and checks them against a model, without torch."""
