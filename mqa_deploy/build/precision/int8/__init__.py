"""Post-training quantisation to INT8. `search` runs the steps, and docs/accuracy.md explains them.

A site (see `structure`) is a group of tensors that share one scale, with the convolutions that read them. It is the
unit that is either quantised or left in float.
"""
