"""Measuring a model's quality and a machine's speed."""
