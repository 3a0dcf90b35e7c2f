"""From a recording and its edits to a program, which is a flat list of steps."""
