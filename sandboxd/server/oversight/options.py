"""The options of approvals and the audit trail."""

from sandboxd.server.options import Options


class OversightOptions(Options):
    pass
