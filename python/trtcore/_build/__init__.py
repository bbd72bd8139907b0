"""From a captured graph to plans and the program that runs them."""
