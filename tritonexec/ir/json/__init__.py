"""Writes a graph as JSON, and spells the parts that `frontends/json` reads back."""
