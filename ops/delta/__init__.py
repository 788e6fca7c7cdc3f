"""Gated DeltaNet: linear attention over a recurrent state."""
