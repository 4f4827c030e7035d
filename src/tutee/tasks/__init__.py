"""A file for each kind of model that Tutee can train: how it encodes rows, predicts and is saved."""
