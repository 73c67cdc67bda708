"""A folder that installs and runs on a device with no network."""
