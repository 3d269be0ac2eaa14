"""Convolutions, and the norms and attention between them."""
