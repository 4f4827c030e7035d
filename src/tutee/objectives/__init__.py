"""A file for each way of learning."""
