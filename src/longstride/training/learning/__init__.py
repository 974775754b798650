"""The part of head training that needs torch: the network, its loss and its optimiser."""
