"""The command line: `main`, shared output and options, and a file per command."""
