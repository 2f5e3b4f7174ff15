"""The algorithms that read a batch of texts under every task of a family."""
