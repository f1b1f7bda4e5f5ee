"""Multinomial processing trees, from the files of multiTree, MPTinR and TreeBUGS."""
