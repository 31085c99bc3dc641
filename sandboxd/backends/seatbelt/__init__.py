"""The `seatbelt` backend, for macOS: `sandbox-exec` with a profile made from the policy."""
