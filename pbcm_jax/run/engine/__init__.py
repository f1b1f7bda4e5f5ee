"""The host side of a run: its pilot, chunks, devices and checkpoints."""
