"""From the installed plugins, a target and the user's choices to a `Space` of families, and to its lock."""
