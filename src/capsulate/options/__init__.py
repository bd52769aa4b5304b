"""Every built-in option, in plain dataclasses. Nothing here imports torch, so `--help` is quick."""
