"""The genotype: its model, its files, its derivation from α and the counts of its spaces."""
