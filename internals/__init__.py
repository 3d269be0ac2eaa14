"""Every private name of torch, comfy-kitchen and ComfyUI that the pack uses, in one file for each library.

Importing one of those files reads no such name, so a name that has moved fails its probe and nothing else.
"""
