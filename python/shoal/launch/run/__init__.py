"""`shoal run`: starts a program's ranks with torchrun's agent."""
