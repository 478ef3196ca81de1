"""What a comparison finds, and its forms as text, JSON and HTML."""
