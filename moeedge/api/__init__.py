"""The pipeline in Python. Each command is a thin call to one of these, and prints what it returns."""
