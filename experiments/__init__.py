"""The experiments behind docs/results/experiments.md and quality.md. Run `python -m experiments --help`."""
