"""How large the models are, and how fast they run on this machine."""
