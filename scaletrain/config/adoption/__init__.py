"""Takes over settings from DeepSpeed's JSON and from `accelerate launch`."""
