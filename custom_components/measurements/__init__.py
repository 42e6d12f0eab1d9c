"""Sizes and counts read from one mask, in physical units."""
