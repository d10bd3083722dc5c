"""Finding, adapting and writing configs."""
