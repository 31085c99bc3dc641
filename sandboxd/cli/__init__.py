"""The `sandbox` and `sandboxd` command lines. Each loads only the module of the command that it runs."""
