"""Expression graphs, which say what a formula does to one element, and the loops made from them."""
