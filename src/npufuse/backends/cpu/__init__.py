"""Vector C for x86-64 and aarch64 hosts."""
