"""Generating text on any back end. Nothing here needs torch."""
