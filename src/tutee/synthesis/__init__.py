"""Prompts in, filtered rows out."""
