"""From what a user asked for to a recipe, in three steps: choose a preset, merge, and resolve what is still open."""

from capsulate.settings.choosing import Choice, choose_recipe
from capsulate.settings.request import Request, read_request
