"""What the exact regressions share: Newton's method on summed statistics, and its coefficients."""
