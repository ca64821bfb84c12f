"""A loaded model: its folder, where its weights live, and what identifies them."""
