"""`rope_scaling` parsed, merged with a checkpoint's settings and validated. Imports no torch."""
