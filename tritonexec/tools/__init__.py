"""Looking inside a run: where its time goes, and what its values are."""
