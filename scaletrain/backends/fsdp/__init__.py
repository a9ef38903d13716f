"""The engine for fsdp, hsdp and fsdp-offload, on torch's FSDP2."""
