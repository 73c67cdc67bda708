"""One TOML file for each device that moeedge builds for."""
