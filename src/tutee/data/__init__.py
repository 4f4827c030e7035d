"""From the user's files and objects to rows, splits and batches."""
