"""What each step's check is made of: generated images, running a graph, comparing tensors and timing."""
