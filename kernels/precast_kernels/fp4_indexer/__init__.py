"""The FP4 indexer: the best dot product of each query with each page of keys."""
