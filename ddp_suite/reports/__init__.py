"""Plots, tables and comparisons, from run folders alone."""
