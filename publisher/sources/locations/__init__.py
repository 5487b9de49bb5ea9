"""Where a source's files are: on this machine, on the Hub, behind a link or in an archive."""
