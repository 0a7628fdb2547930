"""Personalised learning among peers, with no shared model (Berdoz et al. 2021, Algorithm 2)."""
