"""Checks source code: a front end for each language feeds one data-flow analysis."""
