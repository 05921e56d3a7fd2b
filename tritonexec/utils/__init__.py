"""Small utilities that know nothing of graphs."""
