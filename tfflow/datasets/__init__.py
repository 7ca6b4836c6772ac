"""Image pairs with ground truth: the directory layouts of public datasets, and the TFRecords converted from them."""
