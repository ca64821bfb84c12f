"""What all ops share: building and launching kernels, choosing them, and checking them."""
