"""Genotypes as other programs write them. All are read as data; nothing is ever run."""
