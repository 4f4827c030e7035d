"""`tutee train` for diffusion models."""
