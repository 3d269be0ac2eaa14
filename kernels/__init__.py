"""Triton kernels. Nothing here knows comfy-kitchen or ComfyUI.

`problems`, `conv_problems`, `plan`, `gpu`, `tuning` and `strides` import without Triton, so that the pack loads where
it is missing.
"""
