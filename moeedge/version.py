"""The package's version. Looking it up in the installed metadata would add 15 ms to every start."""

VERSION = "0.7.0"
