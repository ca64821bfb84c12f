"""Which format each tensor gets: recipes, the search for one that fits, and the resulting plan."""
