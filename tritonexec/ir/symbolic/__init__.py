"""Integer expressions with ranges, for sizes and indices, and conditions on them."""
