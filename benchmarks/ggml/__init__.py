"""llama.cpp as a target: seeded models, healthy builds and planted faults."""
