"""What moeedge writes to disk: quantised weights, manifests and the folders that hold them."""
