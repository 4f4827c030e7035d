"""Taggers, regressors and embedding models: one script, and a `Job` for what differs between them."""
