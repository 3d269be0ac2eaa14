"""The ops by family, with their formulas and cases. An op's `problem` has the argument names of the public op."""
