"""What the tests share: references, test data and comparisons."""
