"""`tutee train` for a model that teaches itself: `--teacher ema` and `--teacher self`."""
