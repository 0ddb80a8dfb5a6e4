"""Opening a checkpoint without running code from it."""
