"""Converting between our inputs and outputs and those of Ultralytics' exports."""
