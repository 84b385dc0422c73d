"""Finding the device, and fitting kernels to what it has."""
