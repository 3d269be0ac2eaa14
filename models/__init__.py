"""One file for each model whose blocks we fuse."""
