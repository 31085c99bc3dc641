"""The options that make a daemon one of a fleet."""

from sandboxd.server.options import Options


class FleetOptions(Options):
    def node_name(self) -> str:
        """This node's name in its fleet. A single node has none."""
        return ""
