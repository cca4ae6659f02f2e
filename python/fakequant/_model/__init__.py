"""Whole models of any framework: their table of sites, and the functions that change it."""
