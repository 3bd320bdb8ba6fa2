"""Activation checkpointing that changes nothing but memory, and plans itself to a budget."""
