"""Says where a run's time and memory go. Everything is timed on a dry run, so no state changes."""

from tritonexec.tools.profiling.benchmarking import BenchmarkResult, Repeats, benchmark
from tritonexec.tools.profiling.measuring import profile
from tritonexec.tools.profiling.report import Report

__all__ = ["BenchmarkResult", "Repeats", "Report", "benchmark", "profile"]
