"""Thin adapters to other libraries. Each needs its own optional extra."""
