"""A task is what a model finds: so far, boxes. It decodes, compares, scores and draws its results."""
