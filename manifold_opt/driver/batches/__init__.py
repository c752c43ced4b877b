"""Many instances of one problem in one solve."""
