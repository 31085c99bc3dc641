"""The daemon: HTTP routes, tokens and configuration, over a `sessions.node.Node`."""
