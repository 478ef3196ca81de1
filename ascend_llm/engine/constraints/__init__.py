"""What limits the tokens that a request may draw: a grammar, and simple lists of tokens."""
