"""What works on this machine: `abilities` looks at what is installed, and `self_test` proves it by running it."""
