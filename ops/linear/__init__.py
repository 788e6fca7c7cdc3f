"""Matrix products, with the norm, gate and residual fused in."""
