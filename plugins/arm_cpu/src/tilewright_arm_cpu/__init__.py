"""The `arm_cpu` target: aarch64, and armv7 with NEON."""
