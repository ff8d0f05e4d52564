"""The formats of run and sweep folders. Nothing here imports torch."""
