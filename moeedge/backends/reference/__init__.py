"""Plain float32 torch: the definition of every operation, and the oracle for the other back ends."""
