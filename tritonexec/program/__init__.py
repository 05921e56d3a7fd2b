"""A compiled graph: its own weights, and a plan for each bucket of sizes and layout."""
