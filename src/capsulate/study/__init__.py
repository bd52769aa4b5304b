"""Sweeps, diagnostics, reports and benchmarks."""
