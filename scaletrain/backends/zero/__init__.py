"""The engine for ZeRO stages 1 to 3, on DeepSpeed."""
