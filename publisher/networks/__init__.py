"""One folder for each kind of network. docs/adding-a-network.md says what a folder holds."""
