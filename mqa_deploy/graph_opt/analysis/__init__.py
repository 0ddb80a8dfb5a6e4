"""Facts about a graph, found without changing it: sizes, views and attention."""
