"""Loading, running and timing models."""
