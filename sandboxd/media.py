"""The media types of the protocol's bodies."""

JSON, BYTES, TAR = "application/json", "application/octet-stream", "application/x-tar"
EVENTS = "application/x-ndjson"
# An operation as one line of JSON, and then its bytes as they are.
RAW = "application/vnd.sandboxd.raw"
