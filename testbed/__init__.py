"""What tests and benchmarks share: ComfyUI outside its server, a server to drive, and models with random weights."""
