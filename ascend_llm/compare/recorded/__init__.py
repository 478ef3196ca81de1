"""Taps of a model that another engine ran: from hooks, from an msprobe dump, or from a plain file."""
