"""The default calibration text."""
