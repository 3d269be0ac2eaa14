"""One file for each format that a weight is stored in."""
