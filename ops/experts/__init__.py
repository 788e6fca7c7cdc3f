"""Mixture of experts: choosing a token's experts, and the product that gives each its own rows."""
