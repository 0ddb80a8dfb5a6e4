"""Writing LLVM IR: one function for each kind of step, and one that shares the steps out among threads."""
