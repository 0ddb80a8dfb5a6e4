"""One folder for each target: a library that runs models, with its kind of file. `core/targets.py` lists them."""
