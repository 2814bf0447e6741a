"""What a recipe will cost, from the target's config alone."""
