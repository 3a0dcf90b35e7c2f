"""`analognn check`: whether this machine computes what the reference does, and how fast."""
