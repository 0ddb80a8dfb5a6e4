"""Post-training INT8, the same for every target but for the form of its Q/DQ pairs."""
