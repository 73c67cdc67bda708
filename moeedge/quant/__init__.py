"""The quantiser: calibrate, choose widths, scale, rotate and round, one layer at a time."""
