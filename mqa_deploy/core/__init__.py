"""What every other package builds on: errors, files, progress and the manifest. None of it needs OpenCV."""
