"""The graph JSON and the params blobs of TVM's graph executor."""
