"""A source says which files are images and labels, how they pair and how they split. This reads one."""
