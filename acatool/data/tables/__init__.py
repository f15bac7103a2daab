"""Tables that give images their labels, as people and public data sets keep them."""
