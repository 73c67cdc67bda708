"""Running with only some experts in memory. Every back end shares this."""
