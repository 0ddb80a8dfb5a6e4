"""Parity, accuracy and timing."""
