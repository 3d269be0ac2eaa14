"""Triton kernels. Nothing here knows comfy-kitchen or ComfyUI.

Every file takes Triton from `language`, so that the pack loads where it is missing.
"""
