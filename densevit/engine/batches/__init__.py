"""Which samples a step sees, and the workers that load them."""
