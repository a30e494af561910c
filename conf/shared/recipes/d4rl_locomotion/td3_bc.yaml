# The defaults are the recipe.
