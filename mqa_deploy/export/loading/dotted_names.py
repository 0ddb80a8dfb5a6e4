"""Names such as "model.8.conv" and "torch.nn.modules", by which both layers and Python modules nest."""


def is_within(name: str, *outer_names: str) -> bool:
    """Whether `name` is one of `outer_names`, or lies inside one of them."""
    return any(name == outer or name.startswith(f"{outer}.") for outer in outer_names)


def dotted_prefixes(name: str) -> list[str]:
    """For "a.b.c", these are "a", "a.b" and "a.b.c"."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
