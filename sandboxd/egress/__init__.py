"""The proxy through which a sandbox reaches the hosts that its policy allows, and no others."""
