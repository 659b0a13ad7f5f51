"""How fast nbtrain is. `python -m benchmarks --help` lists the parts."""
