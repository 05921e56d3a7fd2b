"""Text generation with a causal language model from `transformers`, on the public executor.

`step` is the one graph: it appends tokens to the cache, and `sampling` picks the next. `assumptions` finds
what in that graph would notice chunks, or a cache of fixed length. `generator` feeds it a request, whose
arguments `request` has checked.
"""
