"""A small compiler from a quantised graph to machine code. docs/compiler.md explains it.

At build time, `lowering` turns the graph into a `program`, which the engine file stores. Where the engine runs,
`codegen` writes a kernel for each step, `machine_code` compiles and caches them, `plan` lays out the memory for each
canvas, and `threads` runs the steps.
"""
