"""Jobs that use an engine: calibration and benchmarks."""
