"""Recipes, the loop, run folders and several processes. This file imports nothing, so `recipe` needs no torch."""
