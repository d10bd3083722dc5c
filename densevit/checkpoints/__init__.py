"""Safe reading of weights, and one pure converter per foreign layout."""
