"""What users call. Each entry point parses its input, feeds the engine and formats results."""
