"""The files that tritonexec reads and writes."""
