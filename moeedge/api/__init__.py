"""The pipeline in Python. The matching commands call these functions and print what they return."""
