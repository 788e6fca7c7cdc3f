"""Tool calls: one module for each form in which models write them."""
