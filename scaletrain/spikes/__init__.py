"""Loss spikes: which updates are skipped, and when a run goes back to a checkpoint. Plain numbers, and no tensors."""
