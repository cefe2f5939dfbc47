"""What the judge can rule on: each target gives a trace, and replays parts of it if it can."""
