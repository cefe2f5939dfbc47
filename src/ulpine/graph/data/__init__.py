"""From pictures and text to a model's inputs."""
