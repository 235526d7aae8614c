"""Reads LoRA adapters as PEFT saves them, with no torch, and checks them against the model."""
