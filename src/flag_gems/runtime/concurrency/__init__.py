"""What keeps the library whole under signals, threads and `fork`."""
