"""The engine for ddp and ddp-zero1, on torch's DistributedDataParallel."""
