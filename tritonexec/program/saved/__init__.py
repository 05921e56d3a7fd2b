"""A program as one file, or as a pickle."""
