"""The verbs for language models."""
