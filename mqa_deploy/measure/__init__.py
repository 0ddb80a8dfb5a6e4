"""Measuring one model: its accuracy (`val`), its speed (`bench`, `profile`) and its contents (`inspect`)."""
