"""The command line. To keep start-up short, each command imports the library only when it runs."""
