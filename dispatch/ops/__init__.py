"""The table's rows. A row's `problem` has the argument names of the public op."""
