"""Traced code: what the device runs. It never sees a request."""
