"""Text generation with a causal language model from `transformers`, on the public executor.

`step` is the one graph: it appends tokens to the cache, and `sampling` picks the next. `generator` feeds it a
request, whose arguments `request` has checked.
"""
