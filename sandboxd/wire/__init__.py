"""The requests and responses of the protocol, as models. No I/O."""
