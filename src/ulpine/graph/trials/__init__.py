"""The further feeds that a check makes of its own accord: other sizes, other branches, and edge values."""
