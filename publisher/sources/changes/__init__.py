"""What a recipe changes in its source before it is built."""
