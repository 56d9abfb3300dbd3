"""All that the library knows about DDP, FSDP, `torch.compile` and torch's other wrappers.

No other folder uses torch's private attributes, so look here first when a new torch breaks one.
"""
