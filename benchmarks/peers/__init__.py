"""Other engines, and the contest in which they take turns with ours."""
