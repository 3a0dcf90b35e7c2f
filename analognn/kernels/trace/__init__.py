"""From an effect's formula to an expression graph."""
