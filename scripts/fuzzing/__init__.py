"""A seeded fuzzer for the readers. docs/untrusted-files.md describes the method."""
