"""What a publish would do, and why. Downloads no weights, imports no torch, changes no registry."""
