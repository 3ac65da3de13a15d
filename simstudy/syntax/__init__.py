"""lavaan syntax to a parameter table, and arithmetic expressions."""
