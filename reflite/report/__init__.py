"""Results as text, JSON, HTML and viewer overlays."""
