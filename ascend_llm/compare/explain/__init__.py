"""Says why a tap is faulty: the likely mistake, the rank, and the state of the MoE operators."""
