"""Using a trained model: prediction, pictures and export."""
