"""`ulpine compare` on the output of real tools, healthy and with planted changes. See `__main__.py`."""
