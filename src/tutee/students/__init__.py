"""Students that Tutee builds when the user names none."""
