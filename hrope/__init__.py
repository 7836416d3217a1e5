"""hrope."""
