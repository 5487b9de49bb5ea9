"""Setting a repository up to publish each night."""
