"""Devices: the ones that can be built for, the one that is here, and its memory."""
