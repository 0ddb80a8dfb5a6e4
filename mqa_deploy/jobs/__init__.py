"""Whole jobs over many files or many steps. Each is one function, which one command calls."""
