"""Devices: the targets that a bundle can be built for, and this machine's GPU, cores, memory and disk."""
