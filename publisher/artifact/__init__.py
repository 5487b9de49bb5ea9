"""The artifact: its manifest, checksums, verification and card."""
