"""The bottom layer: errors, sizes, files and other tools that know nothing of models."""
